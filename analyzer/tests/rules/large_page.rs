//! The HTML report stays small, whatever the job has a lot of.

use crate::scene::*;
use stepscope_analyzer::{Options, Survey};
use stepscope_traces::{Ns, StackId, Timeline};

fn page(job: &[Timeline]) -> String {
    let survey = Survey::new(job.to_vec(), &Options::default()).unwrap();
    let (analysis, mut html) = (survey.analyze().unwrap(), Vec::new());
    analysis.write_html(&analysis.flame_graph().unwrap(), &mut html).unwrap();
    println!("{} bytes", html.len());
    assert!(html.len() < 5_000_000, "{} bytes", html.len());
    String::from_utf8(html).unwrap()
}

fn job(steps: Ns, kernels: Ns, name: impl Fn(Ns) -> String) -> Timeline {
    let length = 100 * kernels;
    let mut scene = Scene::new(steps * length);
    for step in 0..steps {
        scene.step(step * length..(step + 1) * length);
        for kernel in 0..kernels {
            let start = step * length + 100 * kernel + 10;
            scene.kernel_from(MAIN, StackId::EMPTY, &name(kernel), start, start..start + 20 + kernel % 61);
        }
    }
    scene.timeline()
}

#[test]
fn with_100_000_steps() {
    assert!(page(&[job(100_000, 1, |_| "gemm".into())]).contains("to 99999: 100 µs"));
}

#[test]
fn with_1_024_ranks() {
    let rank = |number| {
        let mut timeline = job(3, 2, |_| "gemm".into());
        timeline.processes[0].rank = Some(number);
        timeline
    };
    assert!(page(&(0..1024).map(rank).collect::<Vec<_>>()).contains("mean of ranks 1020 to 1023"));
}

#[test]
fn with_steps_of_25_000_kernels_that_all_have_long_names() {
    let html = page(&[job(2, 25_000, |kernel| format!("kernel_{kernel}{}", "<a>".repeat(30)))]);
    assert!(html.contains("are merged") && html.contains("narrowest frames are left out"));
}
