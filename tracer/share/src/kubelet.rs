//! A client of the kubelet's PodResources API, `v1.PodResourcesLister`, which is gRPC on a Unix socket.

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderMap, Request};
use bytes::Bytes;
use h2::client::SendRequest;
use prost::Message;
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
