//! The build script of each stand-in, which links it as NVIDIA links the real one.

fn main() {
    let soname = match env!("CARGO_PKG_NAME") {
        "stepscope-sim-cuda" => "libcuda.so.1",
        "stepscope-sim-nvml" => "libnvidia-ml.so.1",
        // PyTorch links to NVIDIA's CUPTI. Loaded first under that soname, ours would break `import torch`.
        _ => "libcupti-simulated.so.13",
    };
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");
    // So that the addresses it hands out are its own, whatever is preloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    // Its threads and exit handlers outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=../link.rs");
}
