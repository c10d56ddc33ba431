//! Development tasks, run as `cargo xtask …`.

mod bench;
mod ebpf;
mod gpu_check;
mod schema;
mod shell;
mod test;
mod tools;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the tools that tests need, then run every check and test
    Test {
        /// Passed to `cargo test`, such as a filter
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Only install the tools
    Setup,
    /// Build the committed eBPF object
    Ebpf {
        /// Only check that it is what its source builds
        #[arg(long)]
        check: bool,
    },
    /// Generate the recording's FlatBuffers code
    Schema,
    /// Pack the bundle that checks stepscope on a real GPU
    GpuCheck(gpu_check::Options),
    /// Measure speed and size, as ratios from one run
    Bench {
        /// The benchmarks to run; all by default
        names: Vec<String>,
    },
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Test { arguments } => test::run(&arguments),
        Task::Ebpf { check } => ebpf::run(check),
        Task::Schema => schema::run(false),
        Task::GpuCheck(options) => gpu_check::run(options),
        Task::Setup => tools::install_all(),
        Task::Bench { names } => bench::run(&names),
    }
}
