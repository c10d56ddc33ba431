//! Whom the collector follows, when, and what it says when it cannot.

use std::collections::BTreeSet;
use std::process::Command;

use stepscope_host::{Method, probe};
use stepscope_testkit::{need, root, without_tracing};
use stepscope_traces::ThreadState::{Blocked, Pipe, Runnable, Running, Sleep, Unknown};
use stepscope_traces::{Interval, Timestamp};

use crate::harness::{Job, Seen, now};
use crate::in_settings;
use crate::settings::{Setting, again, in_pid_namespace};

fn last_name(seen: &Seen, pid: u32) -> &str {
    seen.text_of(seen.processes.iter().rfind(|process| process.pid == pid).unwrap().name)
}

fn has_parent(seen: &Seen, pid: u32, parent: u32) -> bool {
    seen.processes.iter().any(|process| (process.pid, process.parent) == (pid, parent))
}

fn assert_family(job: Job) -> Seen {
    let mut outsider = Command::new("sh").args(["-c", "sleep 0.2; sleep 0.2"]).spawn().unwrap();
    let root = job.root.id();
    let seen = job.finish();
    outsider.wait().unwrap();
    let (mark, thread) = (seen.mark("grandchild"), seen.mark("named thread"));
    let (child, grandchild) = (mark.id("child"), mark.id("grandchild"));
    assert!(has_parent(&seen, child, root) && has_parent(&seen, grandchild, child));
    assert_eq!([root, child, grandchild].map(|pid| last_name(&seen, pid)), ["sleep", "sh", "sleep"]);
    let pids = seen.processes.iter().map(|process| process.pid);
    let pids: BTreeSet<u32> = pids.chain(seen.states.values().flatten().map(|state| state.pid)).collect();
    assert_eq!(pids, BTreeSet::from([root, child, grandchild]));
    let name =
        seen.names.iter().rfind(|name| name.tid == thread.id("tid") && seen.text_of(name.name) != "sleep");
    assert_eq!(seen.text_of(name.unwrap().name), "odd ) name");
    seen
}

/// After the exec, the thread sleeps under the leader's id and is no more under its own.
fn assert_exec_is_followed(seen: &Seen) {
    let thread = seen.mark("named thread");
    let after = Interval::new(thread.time().end, Timestamp::from_ns(now()));
    assert!(seen.time_in(thread.id("pid"), after, Sleep) > 400_000_000);
    assert!(seen.spans(thread.id("tid"), after).map(|(_, length, _)| length).sum::<i64>() < 400_000_000);
}

in_settings!(the_family_and_no_outsider);
fn the_family_and_no_outsider(setting: Setting) {
    assert_exec_is_followed(&assert_family(need!(setting.held(&["family"]))));
}

#[test]
fn ids_are_those_of_the_tracers_pid_namespace() {
    need!(in_pid_namespace(&["--mount-proc"]));
    for method in [Method::Ebpf, Method::Perf] {
        assert_exec_is_followed(&assert_family(need!(Job::held(method, &["family"]))));
    }
}

#[test]
fn the_proc_of_another_pid_namespace_is_not_read() {
    need!(in_pid_namespace(&[]));
    assert_exec_is_followed(&assert_family(need!(Job::held(Method::Ebpf, &["family"]))));
    let job = need!(Job::held(Method::Perf, &["family"]));
    assert!(job.status.reason.as_ref().unwrap().contains("--mount-proc"));
    let seen = assert_family(job);
    assert!(
        seen.states
            .values()
            .flatten()
            .all(|span| matches!(span.state, Running | Runnable | Blocked | Unknown))
    );
}

in_settings!(a_crowd: ebpf Ebpf, perf Perf);
fn a_crowd(setting: Setting) {
    let seen = need!(setting.watch(&["crowd"]));
    let mark = seen.mark("crowd");
    let threads = seen.states.values().filter(|states| states[0].pid == mark.id("pid"));
    assert_eq!(threads.count() as i64, mark.number("threads") + 1);
    let children = seen.processes.iter().filter(|process| seen.text_of(process.name) == "true");
    assert_eq!(children.count() as i64, mark.number("children"));
}

in_settings!(the_window: ebpf Ebpf, elevated Elevated, perf Perf, proc Proc);
fn the_window(setting: Setting) {
    let mut job = need!(setting.held(&["idlers", "family"]));
    job.collector.set_recording(false);
    let closed = now();
    job.resume();
    let mark = job.next_mark();
    let (main, sleeper, spinner) = (mark.id("tid"), mark.id("sleeper"), mark.id("spinner"));
    job.drain_until(|seen| has_parent(seen, spinner, main));
    let opened = now();
    job.collector.set_recording(true);
    job.drain_until(|seen| {
        let is_in = |tid, state| {
            seen.states
                .get(&tid)
                .is_some_and(|all| all.iter().any(|span| span.state == state && span.at >= opened))
        };
        is_in(main, Pipe) && is_in(sleeper, Sleep) && is_in(spinner, Running)
    });
    job.collector.set_recording(false);
    let closed_again = now();
    let seen = job.finish();
    let mut known = seen.states.values().flatten().filter(|span| span.state != Unknown);
    // A sample that is under way as the window closes is kept.
    let late = 100_000_000;
    assert!(known.all(|span| span.at < closed + late || (opened..closed_again + late).contains(&span.at)));
    assert!(has_parent(&seen, seen.mark("grandchild").id("grandchild"), seen.mark("grandchild").id("child")));
}

in_settings!(lost_records: ebpf Ebpf, elevated Elevated, perf Perf);
fn lost_records(setting: Setting) {
    let mut job = need!(setting.held(&["flood", "pause", "sleeps"]));
    job.resume();
    let flood = job.next_mark();
    let flooded = now();
    job.drain_until(|seen| {
        seen.states.get(&flood.id("tid")).is_some_and(|all| all[all.len() - 1].at > flooded)
    });
    let seen = job.finish();
    let [warning] = &seen.warnings[..] else { panic!("{:?}", seen.warnings) };
    let lost: i64 = warning.split(' ').find_map(|word| word.parse().ok()).unwrap();

    // Each switch is a record out and a record in, and eBPF sees each wake-up too.
    let per_block = if setting.is_ebpf() { 3 } else { 2 };
    let made = flood.number("blocks") * per_block + flood.number("preemptions") * 2;
    let states = seen.states.values().flatten().filter(|span| span.at < flood.time().end.ns());
    let kept = match setting {
        Setting::Ebpf | Setting::Elevated => states.count(),
        _ => states.filter(|span| span.state == Running).count() * 2,
    } as i64;
    println!("{setting:?}: made {made}, kept {kept}, lost {lost}");
    assert!(lost > 0 && (kept + lost - made).abs() < made / 100, "made {made}, kept {kept}, lost {lost}");

    let spans = || seen.spans(flood.id("tid"), flood.time());
    let gap = spans().filter(|(span, ..)| span.state == Unknown).map(|(_, length, _)| length).sum::<i64>();
    assert!(gap > 0 && spans().filter(|(span, ..)| span.state != Unknown).all(|(_, length, _)| length < gap));
    let later = seen.mark("sleep");
    seen.disturbance.judge(|| assert!(seen.time_of(&later, Sleep) > later.blocked() / 10 * 9));
}

#[test]
fn an_ordinary_user_is_told_what_ebpf_needs() {
    need!(Setting::Perf.enter());
    let cause = probe(Method::Ebpf).unwrap_err();
    assert!(cause.contains("CAP_BPF"), "{cause}");
    assert_eq!(probe(Method::Perf), Ok(()));
    let job = need!(Job::held(Method::Ebpf, &[]));
    assert_eq!((job.status.on, job.status.reason.as_ref()), (false, Some(&cause)));
    assert!(job.finish().processes.is_empty());
}

#[test]
fn a_seccomp_filter_is_named_as_the_cause() {
    need!(root());
    need!(again(without_tracing(&mut Command::new("/proc/self/exe"))));
    let job = need!(Setting::Proc.held(&[]));
    let reason = job.status.reason.clone().unwrap();
    for (method, syscall) in [(Method::Ebpf, "bpf"), (Method::Perf, "perf_event_open")] {
        let cause = probe(method).unwrap_err();
        assert!(
            cause.contains(&format!("seccomp filter refuses {syscall} ")) && reason.contains(&cause),
            "{cause}"
        );
    }
    assert!(!reason.contains('\n'));
    job.finish();
}
