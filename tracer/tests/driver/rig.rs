//! Builds C programs, runs them under the shim, and keeps what it wrote.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use stepscope_testkit::{Sandbox, site_package, succeed, text};
use stepscope_wire::record::Record;
use stepscope_wire::{
    Drained, GpuTiming, Reader, SHARED_MEMORY_VARIABLE, SHIM_VARIABLE, Settings, SharedMemory, Source,
};

const BINARY: &str = env!("CARGO_BIN_EXE_stepscope");

/// `cargo xtask install-check` names another shim, and how to compile and start programs for its system.
fn chosen(variable: &str) -> Option<Vec<String>> {
    Some(std::env::var(format!("STEPSCOPE_TEST_{variable}")).ok()?.lines().map(Into::into).collect())
}

pub static SHIM: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(shim) = chosen("SHIM") {
        return shim.concat().into();
    }
    let output = succeed(Sandbox::new(BINARY).run(&["--host", "off"]).args(["printenv", SHIM_VARIABLE]));
    text(&output.stdout).trim().into()
});

pub fn simulator(library: &str) -> PathBuf {
    SHIM.with_file_name("simulator").join(library)
}

pub fn cuda_headers() -> Option<PathBuf> {
    site_package("nvidia/cu13/include")
}

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/driver/c").join(name)
}

pub fn utf8(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub struct Rig {
    pub sandbox: Sandbox,
}

impl Rig {
    pub fn new() -> Self {
        Self { sandbox: Sandbox::new(BINARY) }
    }

    pub fn compile(&self, source: &Path, output: &str, flags: &[&str]) -> PathBuf {
        let output = self.sandbox.path(output);
        std::fs::create_dir_all(output.parent().unwrap()).unwrap();
        let compiler = chosen("CC").unwrap_or(vec!["cc".into()]);
        let mut cc = self.sandbox.command(&compiler[0]);
        cc.args(&compiler[1..]);
        cc.args(["-D_GNU_SOURCE", "-fPIC", "-pthread", "-Wno-deprecated-declarations", "-Wl,--no-as-needed"]);
        succeed(cc.arg(source).arg("-o").arg(&output).args(flags).arg("-ldl"));
        output
    }

    pub fn library(&self, source: &Path, output: &str, flags: &[&str]) -> PathBuf {
        self.compile(source, output, &[&["-shared"], flags].concat())
    }

    /// A program that `compile` made.
    pub fn command(&self, program: &Path) -> Command {
        let Some(runner) = chosen("RUNNER") else { return self.sandbox.command(program) };
        let mut command = self.sandbox.command(&runner[0]);
        command.args(&runner[1..]).arg(program);
        command
    }

    /// A program that finds the simulated GPU, which logs to this folder.
    pub fn on_simulator(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.sandbox.command(program);
        command.env("LD_LIBRARY_PATH", simulator("")).env("STEPSCOPE_CUPTI", simulator("libcupti.so.13"));
        command.env("STEPSCOPE_SIM_DIR", self.sandbox.path(""));
        command
    }

    /// Runs a command that must succeed, with the shim behind any preload of its own.
    pub fn record(&self, command: &mut Command, gpu_timing: GpuTiming) -> Recorded {
        self.record_and(command, gpu_timing, |_, _| true)
    }

    /// `step` runs before the command and then again and again; the rings are drained when it says so.
    pub fn record_and(
        &self,
        command: &mut Command,
        gpu_timing: GpuTiming,
        mut step: impl FnMut(SharedMemory, &Recorded) -> bool,
    ) -> Recorded {
        let mut reader = Reader::create(Settings { gpu_timing, ..Settings::default() }).unwrap();
        let own = command.get_envs().find_map(|(name, value)| value.filter(|_| name == "LD_PRELOAD"));
        let preload = format!("{} {}", own.unwrap_or_default().display(), SHIM.display());
        command
            .env("LD_PRELOAD", preload)
            .env("NVTX_INJECTION64_PATH", &*SHIM)
            .env(SHARED_MEMORY_VARIABLE, reader.address());
        step(reader.shared_memory(), &Recorded::default());
        let mut child = command.stdout(File::create(self.sandbox.path("stdout")).unwrap()).spawn().unwrap();
        let (mut recorded, started) = (Recorded::default(), Instant::now());
        while child.try_wait().unwrap().is_none() {
            if step(reader.shared_memory(), &recorded) {
                recorded.drain(&mut reader);
            }
            if started.elapsed() > Duration::from_secs(120) {
                child.kill().unwrap();
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        recorded.drain(&mut reader);
        recorded.stdout = self.sandbox.read("stdout");
        let status = child.wait().unwrap();
        assert!(status.success(), "{command:?} ended with {status}:\n{}", recorded.stdout);
        recorded
    }
}

#[derive(Default)]
pub struct Recorded {
    pub records: Vec<(Source, Record)>,
    pub stdout: String,
    texts: HashMap<u32, String>,
}

/// The records of one kind.
macro_rules! all {
    ($recorded:expr, $kind:ident) => {
        ($recorded.records.iter())
            .filter_map(|&(_, record)| match record {
                stepscope_wire::record::Record::$kind(record) => Some(record),
                _ => None,
            })
            .collect::<Vec<_>>()
    };
}
pub(crate) use all;

impl Recorded {
    fn drain(&mut self, reader: &mut Reader) {
        reader.drain(|source, drained| match drained {
            Drained::Record(record) => self.records.push((source, record)),
            Drained::Text { id, bytes } => drop(self.texts.insert(id, text(bytes))),
            Drained::Loss(_) => {}
        });
    }

    pub fn text(&self, id: u32) -> &str {
        if id == 0 { "" } else { &self.texts[&id] }
    }

    /// Each `Status` as its method (empty when off) and its reason.
    pub fn statuses(&self) -> Vec<(&str, &str)> {
        all!(self, Status).iter().map(|status| (self.text(status.method), self.text(status.reason))).collect()
    }

    pub fn warnings(&self) -> Vec<&str> {
        all!(self, Warning).iter().map(|warning| self.text(warning.message)).collect()
    }
}
