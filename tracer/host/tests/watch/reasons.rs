//! What threads wait for.

use stepscope_host::Method;
use stepscope_testkit::{Throttle, need, root};
use stepscope_traces::ThreadState::{self, Blocked, Lock, Network, Pipe, Runnable, Running, Sleep, Storage};
use stepscope_traces::recording::event::State;
use stepscope_traces::{Ns, recording::TextId};

use crate::harness::{Job, Mark, Seen};
use crate::in_settings;
use crate::settings::Setting;

/// The least share of a planted time that must be found.
fn least_share(setting: Setting) -> f64 {
    match setting {
        Setting::Ebpf | Setting::Elevated | Setting::Perf => 0.85,
        Setting::Proc => 0.5,
    }
}

fn assert_near(setting: Setting, seen: &Seen, mark: &Mark, state: ThreadState, planted: Ns) {
    let found = seen.time_of(mark, state);
    let share = found as f64 / planted as f64;
    println!(
        "{setting:?}, {}: {state:?} {:.1}% of {} ms",
        mark.0["name"],
        share * 100.0,
        planted / 1_000_000
    );
    // The error of sampling follows the length of the whole, however small a part was planted.
    let noise = mark.time().len() as f64 * if setting == Setting::Proc { 0.12 } else { 0.03 };
    let least = planted as f64 * least_share(setting) - noise;
    // The stopwatch counts the kernel's way into and out of a short block as CPU time.
    let most = planted as f64 / least_share(setting) + mark.time().len() as f64 * 0.15;
    // Blocks of some tens of microseconds are many, so that chance plays little part.
    let bounds = match (mark.0["brief"] == true, setting.is_ebpf()) {
        (false, _) => least..=most,
        (true, false) => planted as f64 * 0.85..=planted as f64 * 1.15,
        // It ends a block where the wake-up begins, which is before the stopwatch's queueing does.
        (true, true) => planted as f64 * 0.5..=planted as f64 * 1.15,
    };
    seen.disturbance.judge(|| assert!(bounds.contains(&(found as f64)), "{state:?}: {found} ns in {mark:?}"));
}

/// The time that the stopwatch saw blocked is in `state`, and next to none has another reason.
fn assert_blocked(setting: Setting, seen: &Seen, names: &[&str], state: ThreadState) {
    for mark in names.iter().map(|name| seen.mark(name)) {
        assert_near(setting, seen, &mark, state, mark.blocked());
        for other in [Storage, Network, Pipe, Lock, Sleep].into_iter().filter(|&other| other != state) {
            assert!(seen.time_of(&mark, other) < mark.time().len() / 10, "{other:?} in {mark:?}");
        }
    }
}

/// Most of the time in `state` bears the name that the subject gave under `key`.
fn assert_named(seen: &Seen, name: &str, state: ThreadState, key: &str, text: fn(&State) -> TextId) {
    let mark = seen.mark(name);
    let spans = seen.spans(mark.id("tid"), mark.time());
    let named = spans.filter(|(span, ..)| span.state == state && mark.0[key] == seen.text_of(text(span)));
    let (named, all) = (named.map(|(_, length, _)| length).sum::<Ns>(), seen.time_of(&mark, state));
    assert!(named > all / 2, "{named} of {all} ns have the {key} of {mark:?}");
}

fn bytes_asked(seen: &Seen, mark: &Mark) -> i64 {
    seen.spans(mark.id("tid"), mark.time()).map(|(span, ..)| span.bytes as i64).sum()
}

fn assert_woken(seen: &Seen, name: &str, state: ThreadState) {
    let mark = seen.mark(name);
    let blocks = seen.spans(mark.id("tid"), mark.time()).filter(|(span, ..)| span.state == state);
    let wakers: Vec<u32> = blocks.map(|(.., next)| next.waker).collect();
    assert!(
        !wakers.is_empty() && wakers.iter().all(|&waker| waker == mark.id("waker")),
        "{wakers:?} {mark:?}"
    );
}

in_settings!(sleeps);
fn sleeps(setting: Setting) {
    let seen = need!(setting.watch(&["sleeps"]));
    assert_blocked(setting, &seen, &["sleep", "short sleep", "empty select"], Sleep);
}

in_settings!(network);
fn network(setting: Setting) {
    let seen = need!(setting.watch(&["network", "network6"]));
    assert_blocked(setting, &seen, &["recv", "poll", "select", "epoll", "short poll"], Network);
    for name in ["recv", "poll", "select", "epoll", "IPv6 socket"] {
        assert_named(&seen, name, Network, "resource", |span| span.resource);
    }
    if setting.is_ebpf() {
        let mark = seen.mark("recv");
        assert!(
            (mark.number("calls") / 2..=mark.number("calls")).contains(&(bytes_asked(&seen, &mark) / 4096))
        );
    }
}

in_settings!(another_reason_is_not_guessed);
fn another_reason_is_not_guessed(setting: Setting) {
    assert_blocked(setting, &need!(setting.watch(&["other_waits"])), &["signal"], Blocked);
}

in_settings!(pipes);
fn pipes(setting: Setting) {
    let seen = need!(setting.watch(&["pipes"]));
    let names = ["local socket", "pipe", "named pipe"];
    assert_blocked(setting, &seen, &names, Pipe);
    if setting.is_ebpf() {
        names.iter().for_each(|name| assert_woken(&seen, name, Pipe));
    }
}

in_settings!(locks);
fn locks(setting: Setting) {
    let seen = need!(setting.watch(&["locks"]));
    assert_blocked(setting, &seen, &["lock", "short lock"], Lock);
    if setting.is_ebpf() {
        assert_woken(&seen, "lock", Lock);
    }
}

in_settings!(storage: ebpf Ebpf, elevated Elevated, perf Perf, proc Proc);
fn storage(setting: Setting) {
    let seen = need!(setting.watch(&["storage"]));
    assert_blocked(setting, &seen, &["major faults", "read"], Storage);
    let names_faults = setting.is_ebpf() && cfg!(target_arch = "x86_64");
    for name in ["read"].into_iter().chain(names_faults.then_some("major faults")) {
        assert_named(&seen, name, Storage, "resource", |span| span.resource);
        assert_named(&seen, name, Storage, "mount", |span| span.mount);
    }
}

#[test]
fn an_ordinary_user_has_a_busy_jobs_file_named_whatever_it_waited_for_before() {
    let seen = need!(need!(Setting::Perf.enter()).watch(&["busy_reader"]));
    seen.disturbance.judge(|| assert_named(&seen, "second", Storage, "resource", |span| span.resource));
}

#[test]
fn a_fuse_mount_is_storage() {
    need!(root());
    for (method, setting) in [(Method::Ebpf, Setting::Ebpf), (Method::Perf, Setting::Perf)] {
        let seen = need!(Job::held(method, &["fuse"])).finish();
        let named = ["fuse read", "fuse sendfile from", "fuse copy", "fuse mmap"];
        assert_blocked(setting, &seen, &named, Storage);
        assert_blocked(
            setting,
            &seen,
            &["fuse fault", "fuse stat", "fuse close", "fuse sendfile to"],
            Storage,
        );
        // Only the kernel's stack tells which of two files a copy waits for.
        for name in named.into_iter().chain(setting.is_ebpf().then_some("fuse sendfile to")) {
            assert_named(&seen, name, Storage, "resource", |span| span.resource);
            assert_named(&seen, name, Storage, "mount", |span| span.mount);
        }
        assert_named(&seen, "fuse stat", Storage, "resource", |span| span.resource);
        assert!(
            seen.spans(seen.mark("fuse read").id("tid"), seen.mark("fuse sendfile to").time())
                .all(|(span, ..)| !seen.text_of(span.resource).ends_with("/local"))
        );
    }
}

in_settings!(a_slow_peer_is_no_storage);
fn a_slow_peer_is_no_storage(setting: Setting) {
    let seen = need!(setting.watch(&["slow_peer"]));
    assert_blocked(setting, &seen, &["sendfile"], Network);
    assert_named(&seen, "sendfile", Network, "resource", |span| span.resource);
    let linger = seen.mark("linger");
    assert!(seen.time_of(&linger, Storage) < linger.time().len() / 10, "{linger:?}");
}

in_settings!(starvation);
fn starvation(setting: Setting) {
    let seen = need!(setting.watch(&["starved"]));
    for mark in [seen.mark("starved"), seen.mark("queued")] {
        assert_near(setting, &seen, &mark, Runnable, mark.number("queued"));
    }
    let mark = seen.mark("starved");
    assert_near(setting, &seen, &mark, Running, mark.number("cpu"));
}

#[test]
fn a_throttled_thread_is_runnable() {
    let throttle = need!(Throttle::to_percent(20));
    for (method, setting) in [(Method::Ebpf, Setting::Ebpf), (Method::Perf, Setting::Perf)] {
        let job = need!(Job::held(method, &["spin"]));
        throttle.add(job.root.id());
        let seen = job.finish();
        let mark = seen.mark("spin");
        let withheld = mark.time().len() - mark.number("cpu");
        assert!(withheld > mark.time().len() / 2);
        assert_near(setting, &seen, &mark, Runnable, withheld);
    }
}

#[test]
fn a_timer_that_interrupts_a_thread_does_not_make_it_the_waker() {
    let seen = need!(need!(Setting::Ebpf.enter()).watch(&["interrupted"]));
    assert_woken(&seen, "interrupted", Sleep);
}

#[test]
fn a_call_that_blocks_many_times_counts_its_bytes_once() {
    let seen = need!(need!(Setting::Ebpf.enter()).watch(&["large_write"]));
    let mark = seen.mark("large write");
    assert_eq!(bytes_asked(&seen, &mark), mark.number("calls") * mark.number("bytes"));
}
