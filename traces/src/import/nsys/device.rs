//! The GPUs and their work.

use super::database::Cell;
use super::numbers::DeviceNumbers;
use super::{COPIES, Export, KERNELS, MEMSETS, pid_and_tid};
use crate::Device;
use crate::build::{counted, vocabulary};
use crate::{DeviceOp, Limit, OpKind};

/// What every table of device work has, followed by its own columns.
macro_rules! columns {
    ($($own:literal),*) => {
        ["start", "end", "deviceId", "streamId", "correlationId", "globalPid", $($own),*]
    };
}

/// By CUPTI's number for a kind of copy. The last three are migrations of unified memory.
const COPY_KINDS: [&str; 14] = [
    "Unknown", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP", "HtoD",
    "DtoH", "DtoD",
];
/// By Nsight's number for a kind of memory.
const MEMORY_KINDS: [&str; 7] = ["Pageable", "Pinned", "Device", "Array", "Managed", "Device", "Managed"];

impl Export<'_> {
    pub(super) fn read_device_work(&mut self) -> Result<(), Limit> {
        self.numbers = DeviceNumbers::read(self.database)?;
        self.read_kernels()?;
        self.read_copies()?;
        self.read_memsets()?;
        self.read_graphs()?;
        self.read_cards()
    }

    fn read_kernels(&mut self) -> Result<(), Limit> {
        let columns = columns!("demangledName", "shortName", "gridX", "gridY", "gridZ");
        self.database.scan(KERNELS, columns, |[common @ .., demangled, short, x, y, z]| {
            let name = self
                .builder
                .name(self.string(demangled).or(self.string(short)).unwrap_or("unnamed kernel"))?;
            let blocks = [x, y, z].iter().try_fold(1_u32, |blocks, side| blocks.checked_mul(side.number()?));
            self.add_op(common, DeviceOp { name, blocks: blocks.unwrap_or(0), ..DeviceOp::default() });
            Ok(())
        })
    }

    fn read_copies(&mut self) -> Result<(), Limit> {
        let columns = columns!("bytes", "copyKind", "srcKind", "dstKind");
        self.database.scan(COPIES, columns, |[common @ .., bytes, kind, source, destination]| {
            let (source, destination) = (named(&MEMORY_KINDS, source), named(&MEMORY_KINDS, destination));
            let name = format!("Memcpy {} ({source} -> {destination})", named(&COPY_KINDS, kind));
            let op = DeviceOp {
                kind: OpKind::Copy(vocabulary::copy_direction(&name)),
                name: self.builder.name(&name)?,
                bytes: bytes.number().unwrap_or(0),
                pageable: name.contains("Pageable"),
                ..DeviceOp::default()
            };
            self.add_op(common, op);
            Ok(())
        })
    }

    fn read_memsets(&mut self) -> Result<(), Limit> {
        self.database.scan(MEMSETS, columns!("bytes"), |[common @ .., bytes]| {
            let (name, bytes) = (self.builder.name("Memset")?, bytes.number().unwrap_or(0));
            self.add_op(common, DeviceOp { kind: OpKind::Memset, name, bytes, ..DeviceOp::default() });
            Ok(())
        })
    }

    /// By default Nsight times a graph as a whole, not its kernels.
    fn read_graphs(&mut self) -> Result<(), Limit> {
        let mut graphs = 0;
        self.database.scan("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", columns!("graphId"), |[common @ .., id]| {
            let name = self.builder.name(&format!("CUDA graph {}", id.number().unwrap_or(0_i64)))?;
            self.add_op(common, DeviceOp { name, ..DeviceOp::default() });
            graphs += 1;
            Ok(())
        })?;
        if graphs > 0 {
            self.builder.tables.timeline.warnings.push(format!(
                "Nsight timed {} as a whole, so each counts as one compute kernel, its collectives and gaps \
                 included. Profile with `--cuda-graph-trace node` to see inside.",
                counted(graphs, "graph replay")
            ));
        }
        Ok(())
    }

    fn add_op(&mut self, [start, end, device, stream, correlation, process]: [Cell; 6], op: DeviceOp) {
        let Some(time) = self.time(start, end) else { return };
        let pid = process.number::<i64>().map(|_| pid_and_tid(process).0);
        let process = pid.map(|pid| self.builder.tables.process(pid));
        let ordinal = self.numbers.of_work(pid, device.number().unwrap_or(0));
        let op = DeviceOp { time, stream: stream.number().unwrap_or(0), count: 1, ..op };
        self.builder.add_op(process, ordinal, op, correlation.number().unwrap_or(0));
    }

    fn read_cards(&mut self) -> Result<(), Limit> {
        let columns = ["id", "name", "uuid", "smCount", "totalMemory", "computeMajor", "computeMinor"];
        self.database.scan(
            "TARGET_INFO_GPU",
            columns,
            |[id, name, uuid, multiprocessors, memory, major, minor]| {
                let ordinal = id.number().and_then(|id| self.numbers.of_gpu(id));
                self.builder.cards.extend(ordinal.map(|ordinal| Device {
                    ordinal,
                    name: name.text().map(Into::into),
                    uuid: uuid.text().map(|uuid| format!("GPU-{}", uuid.trim_start_matches("GPU-"))),
                    multiprocessors: multiprocessors.number(),
                    compute_capability: crate::ComputeCapability::new(major.number(), minor.number()),
                    memory_bytes: memory.number(),
                    ..Device::default()
                }));
                Ok(())
            },
        )
    }
}

fn named(names: &[&'static str], number: Cell) -> &'static str {
    number.number::<usize>().and_then(|index| names.get(index)).unwrap_or(&"Unknown")
}
