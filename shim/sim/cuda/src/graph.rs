//! Graphs and their replay.

use std::ffi::c_void;
use std::sync::Arc;

use stepscope_sim_core::ffi::{Array, Out};
use stepscope_sim_core::tool::Placed;

use crate::entry::Call;
use crate::error::{Error, Result, given, put};
use crate::gpu::{Gpu, gpu};
use crate::handle::Handle;
use crate::launch::Arguments;
use crate::memset::FillNode;
use crate::moment::Moment;
use crate::objects::Executable;
use crate::schedule;
use crate::shaped_copy::Copy3d;
use crate::work::{Graph, Op, Shape};

impl Graph {
    /// Runs each node as soon as `after` has come and those it depends on are done, and says when the last ends.
    fn run(&self, gpu: &mut Gpu, launch: Placed, after: &Moment) -> Moment {
        let mut ends: Vec<Moment> = Vec::with_capacity(self.0.len());
        for node in &self.0 {
            let before = node.dependencies.iter().map(|&before| &ends[before]);
            let ready = before.fold(after.clone(), |ready, end| gpu.deferred.later_of(&ready, end));
            let placed = Placed { node: node.handle as u32, ..launch };
            ends.push(match &node.op {
                Op::Graph(_, child) => child.run(gpu, placed, &ready),
                op => gpu.run(op, placed, &ready),
            });
        }
        let start = gpu.run(&Op::Empty, launch, after);
        ends.iter().fold(start, |last, end| gpu.deferred.later_of(&last, end))
    }
}

/// `CUDA_KERNEL_NODE_PARAMS` as it was first.
#[repr(C)]
struct KernelNode {
    function: Handle,
    shape: Shape,
    arguments: Arguments,
}

#[repr(C)]
struct KernelNodeV2 {
    node: KernelNode,
    kernel: Handle,
    context: Handle,
}

#[repr(C)]
struct InstantiateParameters {
    flags: u64,
    upload_stream: Handle,
    failed_node: Handle,
    result: u32,
}

fn op_of(node: Handle) -> Result<Op> {
    given(gpu()?.graphs.0.values().find_map(|graph| Some(graph.0[graph.index(node)?].op.clone())))
}

fn kernel_node(node: Handle) -> Result<KernelNode> {
    let Op::Kernel(kernel) = op_of(node)? else { return Err(Error::INVALID_VALUE) };
    Ok(KernelNode { function: kernel.handle, shape: kernel.shape, arguments: Arguments::NONE })
}

fn add_node(node: Out<Handle>, graph: Handle, after: Array<Handle>, count: usize, op: Op) -> Result {
    let after = given(after.items(count))?;
    put(node, gpu()?.graphs.get(graph)?.add(op, after)?)
}

fn instantiate(executable: Out<Handle>, graph: Handle) -> Result {
    let mut gpu = gpu()?;
    let graph = Arc::new(gpu.graphs.get(graph)?.clone());
    gpu.last_graph_id += 1;
    let id = gpu.last_graph_id;
    put(executable, gpu.executables.add(Executable { id, graph, done: Moment::default() }))
}

fn replay(call: Call, executable: Handle, stream: Handle) -> Result {
    let mut gpu = gpu()?;
    let Executable { id, graph, done } = gpu.executables.get(executable)?.clone();
    let stream = gpu.uncaptured_stream(call, stream)?;
    let (launch, after) = gpu.next_place(call, stream)?;
    let after = gpu.deferred.later_of(&after, &done);
    let end = graph.run(&mut gpu, Placed { graph: id, ..launch }, &after);
    gpu.executables.get(executable)?.done = end.clone();
    schedule::take_queue_slot(gpu, stream, launch.queued, end)
}

type Unused = *mut c_void;

entries! { call;
    10000 cuGraphCreate(graph: Out<Handle>, _flags: u32) {
        put(graph, gpu()?.graphs.add(Graph::default()))
    }
    10000 cuGraphDestroy(graph: Handle) {
        gpu()?.graphs.remove(graph).map(drop)
    }
    10000 cuGraphAddEmptyNode(node: Out<Handle>, graph: Handle, after: Array<Handle>, count: usize) {
        add_node(node, graph, after, count, Op::Empty)
    }
    10000 cuGraphAddChildGraphNode(
        node: Out<Handle>, graph: Handle, after: Array<Handle>, count: usize, child: Handle,
    ) {
        let child = gpu()?.graphs.get(child)?.clone();
        let copy = gpu()?.graphs.add(child.clone());
        add_node(node, graph, after, count, Op::Graph(copy, child.into()))
    }
    10000 cuGraphAddKernelNode(
        node: Out<Handle>, graph: Handle, after: Array<Handle>, count: usize, parameters: Option<&KernelNode>,
    ) {
        let &KernelNode { function, shape, arguments } = given(parameters)?;
        let kernel = gpu()?.kernel(function, shape, arguments)?;
        add_node(node, graph, after, count, Op::Kernel(kernel))
    }
    12000 cuGraphAddKernelNode_v2(
        node: Out<Handle>, graph: Handle, after: Array<Handle>, count: usize,
        parameters: Option<&KernelNodeV2>,
    ) {
        let &KernelNodeV2 { node: KernelNode { function, shape, arguments }, kernel, .. } =
            given(parameters)?;
        let kernel = gpu()?.kernel(if function == 0 { kernel } else { function }, shape, arguments)?;
        add_node(node, graph, after, count, Op::Kernel(kernel))
    }
    10000 cuGraphGetNodes(graph: Handle, nodes: Array<Handle>, count: Option<&mut usize>) {
        let (mut gpu, count) = (gpu()?, given(count)?);
        let all = &gpu.graphs.get(graph)?.0;
        let listed = if nodes.is_null() { all.len() } else { all.len().min(*count) };
        nodes.fill(*count, all.iter().map(|node| node.handle).chain(std::iter::repeat(0)));
        *count = listed;
        Ok(())
    }
    10000 cuGraphNodeGetType(node: Handle, kind: Out<u32>) {
        put(kind, match op_of(node)? {
            Op::Kernel(_) => 0,
            Op::Copy(_) => 1,
            Op::Memset(_) => 2,
            Op::Host(_) => 3,
            Op::Graph(..) => 4,
            Op::Empty => 5,
            Op::Allocate => 10,
            Op::Free => 11,
        })
    }
    10000 cuGraphKernelNodeGetParams(node: Handle, parameters: Out<KernelNode>) {
        put(parameters, kernel_node(node)?)
    }
    12000 cuGraphKernelNodeGetParams_v2(node: Handle, parameters: Out<KernelNodeV2>) {
        put(parameters, KernelNodeV2 { node: kernel_node(node)?, kernel: 0, context: 0 })
    }
    10000 cuGraphMemcpyNodeGetParams(node: Handle, parameters: Out<Copy3d>) {
        let Op::Copy(transfer) = op_of(node)? else { return Err(Error::INVALID_VALUE) };
        put(parameters, Copy3d::from(&transfer))
    }
    10000 cuGraphMemsetNodeGetParams(node: Handle, parameters: Out<FillNode>) {
        let Op::Memset(fill) = op_of(node)? else { return Err(Error::INVALID_VALUE) };
        put(parameters, FillNode::from(&fill))
    }
    10000 cuGraphChildGraphNodeGetGraph(node: Handle, graph: Out<Handle>) {
        let Op::Graph(child, _) = op_of(node)? else { return Err(Error::INVALID_VALUE) };
        put(graph, child)
    }
    10000 cuGraphInstantiate(
        executable: Out<Handle>, graph: Handle, _failed: Unused, _log: Unused, _bytes: usize,
    ) {
        instantiate(executable, graph)
    }
    11000 cuGraphInstantiate_v2(
        executable: Out<Handle>, graph: Handle, _failed: Unused, _log: Unused, _bytes: usize,
    ) {
        instantiate(executable, graph)
    }
    11040 cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) {
        instantiate(executable, graph)
    }
    12000 cuGraphInstantiateWithParams / cuGraphInstantiateWithParams_ptsz(
        executable: Out<Handle>, graph: Handle, parameters: Option<&mut InstantiateParameters>,
    ) {
        let (parameters, result) = (given(parameters)?, instantiate(executable, graph));
        (parameters.failed_node, parameters.result) = (0, result.is_err().into());
        result
    }
    11010 cuGraphUpload / cuGraphUpload_ptsz(executable: Handle, stream: Handle) {
        let mut gpu = gpu()?;
        gpu.uncaptured_stream(call, stream)?;
        gpu.executables.get(executable).map(drop)
    }
    10000 cuGraphLaunch / cuGraphLaunch_ptsz(executable: Handle, stream: Handle) {
        replay(call, executable, stream)
    }
    10000 cuGraphExecDestroy(executable: Handle) {
        gpu()?.executables.remove(executable).map(drop)
    }
}
