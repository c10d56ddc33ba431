//! What the other tests take for granted of the stand-ins for PyTorch's CUDA libraries.

use stepscope_testkit::{need, text, torch_cuda};

#[test]
fn small_values_are_right_and_a_collective_waits_in_its_stream() {
    let (sandbox, cuda) = (crate::sandbox(), need!(torch_cuda()));
    crate::run(&sandbox, cuda.run_ranks(&sandbox, &[], 2).arg("stand_ins.py"));
}

#[test]
fn a_function_that_they_lack_ends_the_job_with_its_name() {
    let (sandbox, cuda) = (crate::sandbox(), need!(torch_cuda()));
    let job = "import ctypes; ctypes.CDLL('libcudart.so.13').cudaIpcGetMemHandle()";
    let ended = cuda.bare(&sandbox).args(["-c", job]).output().unwrap();
    assert!(!ended.status.success());
    assert!(text(&ended.stderr).contains("The CUDA stand-ins lack cudaIpcGetMemHandle"), "{ended:?}");
}
