//! A client of the kubelet's PodResources API, `v1.PodResourcesLister`, which is gRPC on a Unix socket.

use crate::device_id::DeviceId;
use anyhow::{Context, Result, ensure};
use axum::http::{HeaderMap, Request};
use bytes::Bytes;
use h2::client::SendRequest;
use prost::Message;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(2);
const LARGEST_ANSWER: usize = 16 << 20;
/// A gRPC message starts with a flag for compression and its length.
const EMPTY_MESSAGE: [u8; 5] = [0; 5];

#[derive(Message)]
pub(crate) struct PodList {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<PodResources>,
}

#[derive(Message)]
pub(crate) struct PodResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<ContainerResources>,
}

#[derive(Message)]
pub(crate) struct ContainerResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<Devices>,
    #[prost(message, repeated, tag = "5")]
    claims: Vec<Claim>,
}

/// What Dynamic Resource Allocation gave a container.
#[derive(Message)]
struct Claim {
    #[prost(message, repeated, tag = "4")]
    devices: Vec<ClaimedDevice>,
}

/// Before Kubernetes 1.31 it has only its CDI names.
#[derive(Message)]
struct ClaimedDevice {
    #[prost(message, repeated, tag = "1")]
    cdi: Vec<CdiDevice>,
    #[prost(string, tag = "2")]
    driver: String,
    #[prost(string, tag = "4")]
    name: String,
}

#[derive(Message)]
struct CdiDevice {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(Message)]
pub(crate) struct Allocatable {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Devices>,
}

#[derive(Message)]
pub(crate) struct Devices {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(string, repeated, tag = "2")]
    pub ids: Vec<String>,
}

impl ContainerResources {
    /// By their names.
    pub fn claimed_gpus(&self) -> BTreeMap<String, DeviceId> {
        let gpu = |name: &str| {
            Some((name.to_owned(), DeviceId::of_claim(name).or_else(|| DeviceId::of_cuda(name))?))
        };
        let named = |device: &ClaimedDevice| match device.driver.as_str() {
            "gpu.nvidia.com" => gpu(&device.name).or_else(|| Some((device.name.clone(), DeviceId::Unknown))),
            "" => device.cdi.iter().find_map(|cdi| {
                let (kind, name) = cdi.name.split_once('=')?;
                gpu(name).filter(|_| matches!(kind, "nvidia.com/gpu" | "k8s.gpu.nvidia.com/device"))
            }),
            _ => None,
        };
        self.claims.iter().flat_map(|claim| &claim.devices).filter_map(named).collect()
    }
}

/// The GPUs and replicas among the `devices` of plugins, by their ids.
pub(crate) fn gpus(devices: &[Devices]) -> BTreeMap<String, DeviceId> {
    // Other devices have bare numbers too, NVIDIA's network cards among them.
    let is_gpu = |resource: &str, id: &str| {
        !id.starts_with(|letter: char| letter.is_ascii_digit()) || resource.starts_with("nvidia.com/gpu")
    };
    let ids = devices
        .iter()
        .flat_map(|Devices { resource, ids }| ids.iter().filter(move |id| is_gpu(resource, id)));
    ids.filter_map(|id| Some((id.clone(), DeviceId::of_plugin(id)?))).collect()
}

/// The pods' devices, and all that the kubelet can hand out, which an old one does not tell.
pub(crate) fn ask(socket: &Path) -> Result<(PodList, Allocatable)> {
    let conversation = async {
        let (client, connection) =
            h2::client::handshake(tokio::net::UnixStream::connect(socket).await?).await?;
        tokio::spawn(connection);
        let pods = call(client.clone(), "List").await?;
        Ok((pods, call(client, "GetAllocatableResources").await.unwrap_or_default()))
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    runtime
        .block_on(async { tokio::time::timeout(PATIENCE, conversation).await.context("it does not answer")? })
}

async fn call<Answer: Message + Default>(client: SendRequest<Bytes>, method: &str) -> Result<Answer> {
    let request = Request::post(format!("http://localhost/v1.PodResourcesLister/{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(())?;
    let (response, mut question) = client.ready().await?.send_request(request, false)?;
    question.send_data(Bytes::from_static(&EMPTY_MESSAGE), true)?;
    let (head, mut body) = response.await?.into_parts();
    let mut answer = Vec::new();
    while let Some(data) = body.data().await.transpose()? {
        body.flow_control().release_capacity(data.len())?;
        answer.extend(data);
        ensure!(answer.len() <= LARGEST_ANSWER, "its answer is too long");
    }
    check_status(&body.trailers().await?.unwrap_or(head.headers))?;
    let message = answer.strip_prefix(&[0]).and_then(|rest| rest.get(4..));
    Ok(Answer::decode(message.context("its answer is empty or compressed")?)?)
}

fn check_status(headers: &HeaderMap) -> Result<()> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("none");
    ensure!(
        header("grpc-status") == "0",
        "gRPC status {}: {}",
        header("grpc-status"),
        header("grpc-message")
    );
    Ok(())
}
