//! The log of what truly ran: a line of JSON for each operation, written as it is queued.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::Write;

use stepscope_process::Reserve;
use stepscope_sim_core::machine;
use stepscope_sim_core::slices::slice_ns;
use stepscope_sim_core::tool::{Memory, Placed};

use crate::clock;
use crate::work::{Op, Transfer};

const BUFFER_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct Log {
    file: Option<(File, Reserve)>,
    text: String,
    /// Under time-slicing, work whose real times are not known yet.
    unfinished: VecDeque<(Op, Placed, u32)>,
    unbuffered: bool,
}

impl Log {
    pub fn open() -> Self {
        let open = |folder: std::path::PathBuf| {
            let path = folder.join(format!("{}.jsonl", std::process::id()));
            let file = OpenOptions::new().create(true).append(true).open(&path);
            file.inspect_err(|error| {
                machine::report_error(&format!("cannot write {}: {error}", path.display()))
            })
            .ok()
        };
        let with_reserve = |file| {
            let reserve = Reserve::on_disk_of(&file);
            (file, reserve)
        };
        Self { file: machine::folder().and_then(open).map(with_reserve), ..Self::default() }
    }

    /// `gpu` is the device's index in the machine.
    pub fn write(&mut self, op: &Op, placed: &Placed, gpu: u32) {
        if slice_ns().is_some() && self.file.is_some() {
            self.unfinished.push_back((op.clone(), *placed, gpu));
        } else {
            self.add_line(op, placed, gpu, None);
        }
        if self.unbuffered || self.text.len() >= BUFFER_BYTES || self.unfinished.len() % 256 == 255 {
            self.flush();
        }
    }

    fn add_finished(&mut self) {
        let now = if self.unbuffered { u64::MAX } else { clock::now() };
        while let Some((op, planned, gpu)) =
            self.unfinished.pop_front_if(|(_, planned, _)| planned.end <= now)
        {
            let (queued, start) = (clock::real_end(planned.queued), clock::real_start(planned.start));
            let placed = Placed { queued, start, end: clock::real_end(planned.end).max(start), ..planned };
            self.add_line(&op, &placed, gpu, Some(planned.end - planned.start));
        }
    }

    fn add_line(&mut self, op: &Op, placed: &Placed, gpu: u32, ran_ns: Option<u64>) {
        let (kind, name, bytes) = match op {
            _ if self.file.is_none() => return,
            Op::Kernel(kernel) => ("kernel", kernel.function.name_as_json.as_str(), 0),
            Op::Copy(copy) => ("copy", direction(copy), copy.bytes()),
            Op::Memset(fill) => ("memset", r#""Memset""#, fill.bytes()),
            Op::Host(_) => ("host_function", r#""HostFunction""#, 0),
            Op::Empty | Op::Allocate | Op::Free | Op::Graph(..) => return,
        };
        self.text.extend([r#"{"kind":""#, kind, r#"","name":"#, name]);
        for (key, number) in [
            (r#","device":"#, placed.device.into()),
            (r#","gpu":"#, gpu.into()),
            (r#","stream":"#, placed.stream.into()),
            (r#","graph":"#, placed.graph.into()),
            (r#","queued_ns":"#, placed.queued),
            (r#","start_ns":"#, placed.start),
            (r#","end_ns":"#, placed.end),
            (r#","bytes":"#, bytes),
        ] {
            self.text.extend([key, itoa::Buffer::new().format::<u64>(number)]);
        }
        if let Op::Copy(copy) = op {
            let pageable = [copy.from.end.memory, copy.to.end.memory].contains(&Memory::Pageable);
            self.text.push_str(if pageable { r#","pageable":true"# } else { r#","pageable":false"# });
        }
        if let Some(ran_ns) = ran_ns {
            self.text.extend([r#","ran_ns":"#, itoa::Buffer::new().format(ran_ns)]);
        }
        self.text.push_str("}\n");
    }

    pub fn flush(&mut self) {
        self.add_finished();
        // A disk that is nearly full ends the log, never the job.
        let text = self.text.as_bytes();
        self.file.take_if(|(file, reserve)| {
            reserve.admit(file, text.len() as u64).and_then(|()| file.write_all(text)).is_err()
        });
        self.text.clear();
    }

    /// For the end of the process, whose later exit handlers may still queue work.
    pub fn stop_buffering(&mut self) {
        self.unbuffered = true;
        self.flush();
    }
}

fn direction(copy: &Transfer) -> &'static str {
    match (copy.from.end.memory.on_host(), copy.to.end.memory.on_host()) {
        (true, true) => r#""HtoH""#,
        (true, false) => r#""HtoD""#,
        (false, true) => r#""DtoH""#,
        _ if copy.from.end.is_peer_of(copy.to.end) => r#""PtoP""#,
        _ => r#""DtoD""#,
    }
}
