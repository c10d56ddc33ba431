//! A private view of the machine, in which `nobody` may use sudo and root may install things.

use std::process::{Command, Stdio};
use stepscope_testkit::{ORDINARY_USER, Sandbox, root, succeed, tool};
use stepscope_traces::recording::FILE_NAME;
use stepscope_traces::{Thread, ThreadState, Timeline};

pub const COLLECTOR: &str = "/usr/local/libexec/stepscope-collector";
/// A group that `nobody` is in there.
pub const GROUP: &str = "stepscope-test";

const SET_UP: &str = r#"
mount --make-rprivate /
mount -t tmpfs -o mode=755 none /run
for folder in etc usr; do
    mkdir /run/$folder /run/$folder.work
    mount -t overlay -o lowerdir=/$folder,upperdir=/run/$folder,workdir=/run/$folder.work none /$folder
done
mount -t tmpfs -o mode=755 none /usr/local
mkdir /usr/local/bin
cp stepscope /usr/local/bin
cp -a "$SUDO_FILES/usr/libexec/sudo" /usr/libexec
install -m 4755 "$SUDO_FILES/usr/bin/sudo" /usr/bin
printf '%s required pam_permit.so\n' auth account session > /etc/pam.d/sudo
printf '%s\n' 'Defaults env_reset, use_pty, !fqdn, !syslog, secure_path=/usr/local/bin:/usr/bin:/bin' \
    'nobody ALL=(root) NOPASSWD: ALL' > /etc/sudoers
chmod 440 /etc/sudoers
echo "$GROUP:x:54321:nobody" >> /etc/group
"#;

pub struct Machine {
    pub sandbox: Sandbox,
}

/// Runs `test` on a thread with a mount namespace of its own, which ends with it.
pub fn on_a_machine(test: impl FnOnce(&Machine) + Send) {
    let Some(sudo) = root().and_then(|()| tool("sudo")) else { return };
    let machine = Machine { sandbox: Sandbox::new(env!("CARGO_BIN_EXE_stepscope")) };
    let inside = || {
        // SAFETY: a plain call, which changes only this thread and what it starts.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
        succeed(machine.as_root(SET_UP).env("SUDO_FILES", sudo).env("GROUP", GROUP));
        test(&machine);
    };
    std::thread::scope(|scope| drop(scope.spawn(inside)));
}

impl Machine {
    fn command(&self, words: &[&str], script: &str) -> Command {
        let mut command = self.sandbox.command(words[0]);
        command.args(&words[1..]).args(["-ec", script]).env_clear().stderr(Stdio::piped());
        command.env("PATH", "/own/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin");
        command
    }

    pub fn as_root(&self, script: &str) -> Command {
        self.command(&["sh"], script)
    }

    /// `options` go to `setpriv`.
    pub fn as_user_with(&self, options: &[&str], script: &str) -> Command {
        let id = ORDINARY_USER.to_string();
        let setpriv = ["setpriv", "--reuid", &id, "--regid", &id, "--init-groups"];
        let mut command = self.command(&[&setpriv, options, &["sh"]].concat(), script);
        command.env("HOME", "/nonexistent");
        command
    }

    pub fn as_user(&self, script: &str) -> Command {
        self.as_user_with(&[], script)
    }

    pub fn install_collector(&self) {
        succeed(&mut self.as_root("stepscope install-collector"));
    }

    /// `sources.host` of the report in `folder`.
    pub fn host_source(&self, folder: &str) -> serde_json::Value {
        self.sandbox.json(&format!("{folder}/report.json"))["sources"]["host"].take()
    }

    pub fn timeline(&self, folder: &str) -> Timeline {
        stepscope_traces::Trace::open(&self.sandbox.path(folder).join(FILE_NAME), &|_| {})
            .unwrap()
            .into_timeline()
    }
}

/// The threads of the processes that last ran `program`.
pub fn threads_of<'a>(timeline: &'a Timeline, program: &'a str) -> impl Iterator<Item = &'a Thread> {
    let runs_it = move |thread: &&Thread| {
        timeline.names.text(timeline.processes[thread.process.index()].name) == program
    };
    timeline.threads.iter().filter(runs_it)
}

pub fn was_seen_in(timeline: &Timeline, program: &str, state: ThreadState) -> bool {
    threads_of(timeline, program).flat_map(|thread| &thread.states).any(|change| change.state == state)
}
