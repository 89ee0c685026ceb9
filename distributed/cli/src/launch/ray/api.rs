//! The HTTP API of Ray's dashboard.

use std::collections::HashMap;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tungstenite::client::IntoClientRequest;
use ureq::http::{HeaderValue, Request, header::AUTHORIZATION};
use ureq::tls::{RootCerts, TlsConfig};

#[derive(Clone)]
pub struct Api {
    pub address: String,
    pub token: Option<String>,
    agent: ureq::Agent,
}

#[derive(Clone, Deserialize)]
pub struct Node {
    pub node_id: String,
    pub node_ip: String,
    pub is_head_node: bool,
    pub resources_total: HashMap<String, f64>,
    #[serde(default)]
    pub labels: HashMap<String, String>,
}

#[derive(Deserialize)]
pub struct Job {
    pub status: String,
    pub message: Option<String>,
    /// Negative for a signal.
    pub driver_exit_code: Option<i32>,
}

impl Job {
    pub fn has_ended(&self) -> bool {
        !["PENDING", "RUNNING"].contains(&&self.status[..])
    }
}

/// Ray has answered with this status, which is no success.
#[derive(Debug)]
pub struct Refusal(pub u16, String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let advice = "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, or put it in ~/.ray/auth_token";
        match self {
            Self(401, _) => write!(f, "it needs the cluster's token. {advice}"),
            Self(403, _) => write!(f, "the token is not this cluster's. {advice}"),
            Self(status, text) => write!(f, "status {status}: {text}"),
        }
    }
}

impl std::error::Error for Refusal {}

pub fn is_absent(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Refusal(404, _)))
}

/// Where Ray's own client looks for it.
fn token() -> anyhow::Result<Option<String>> {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let usual = || Some(std::env::home_dir()?.join(".ray/auth_token")).filter(|path| path.exists());
    let text =
        match (set("RAY_AUTH_TOKEN"), set("RAY_AUTH_TOKEN_PATH").map(Into::into).or_else(usual)) {
            (Some(text), _) => text.to_string_lossy().into(),
            (None, Some(path)) => std::fs::read_to_string(&path)
                .with_context(|| format!("cannot read Ray's token in {}", path.display()))?,
            (None, None) => return Ok(None),
        };
    ensure!(
        text.trim().bytes().all(|byte| byte.is_ascii_graphic()),
        "Ray's token is more than one word"
    );
    Ok(Some(text.trim().into()))
}

impl Api {
    pub fn new(address: &str) -> anyhow::Result<Self> {
        let (scheme, rest) = address.split_once("://").unwrap_or(("http", address));
        ensure!(
            ["http", "https"].contains(&scheme) && !rest.contains(['@', '?', '#']),
            "--ray takes the address of the dashboard, such as http://HEAD:8265"
        );
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(Some(Duration::from_secs(60)));
        let address = format!("{scheme}://{}", rest.trim_end_matches('/'));
        Ok(Self { address, token: token()?, agent: config.build().into() })
    }

    fn bearer(&self) -> Option<HeaderValue> {
        format!("Bearer {}", self.token.as_ref()?).parse().ok()
    }

    pub fn call(&self, method: &str, path: &str, body: &[u8]) -> anyhow::Result<impl Read + use<>> {
        let call = || {
            let mut request = Request::builder()
                .method(method)
                .uri(format!("{}{path}", self.address))
                .body(body)?;
            request.headers_mut().extend(self.bearer().map(|value| (AUTHORIZATION, value)));
            let (head, mut body) = self.agent.run(request)?.into_parts();
            if !head.status.is_success() {
                // A Python traceback ends with its cause.
                let text = body.read_to_string().unwrap_or_default();
                let cause = text.lines().rfind(|line| line.len() > 1).unwrap_or_default();
                bail!(Refusal(head.status.as_u16(), cause.chars().take(500).collect()));
            }
            Ok(body.into_reader())
        };
        call().with_context(|| format!("Ray at {}", self.address))
    }

    /// The part of an answer that a JSON pointer names.
    pub fn get<T: DeserializeOwned>(&self, path: &str, pointer: &str) -> anyhow::Result<T> {
        let answer = std::io::BufReader::new(self.call("GET", path, b"")?);
        let part = serde_json::from_reader(answer).and_then(|mut all: Value| {
            serde_json::from_value(all.pointer_mut(pointer).map(Value::take).unwrap_or_default())
        });
        part.with_context(|| {
            format!("{}{path} does not answer as Ray's dashboard does", self.address)
        })
    }

    /// Those that are alive.
    pub fn nodes(&self) -> anyhow::Result<Vec<Node>> {
        let query =
            "limit=10000&detail=1&filter_keys=state&filter_predicates=%3D&filter_values=ALIVE";
        self.get(&format!("/api/v0/nodes?{query}"), "/data/result/result")
    }

    /// What is used and what there is of each node's resources, as of a few seconds ago. A cluster
    /// without an autoscaler's monitor does not tell.
    pub fn usage(&self) -> HashMap<String, HashMap<String, [f64; 2]>> {
        self.get("/api/cluster_status", "/data/clusterStatus/loadMetricsReport/usageByNode")
            .unwrap_or_default()
    }

    pub fn job(&self, id: &str) -> anyhow::Result<Job> {
        self.get(&format!("/api/jobs/{id}"), "")
    }

    /// SIGTERM, and later SIGKILL.
    pub fn stop(&self, id: &str) -> anyhow::Result<()> {
        self.call("POST", &format!("/api/jobs/{id}/stop"), b"").map(drop)
    }

    /// A job's output from its start, as it comes. It ends with the job or with the connection.
    pub fn tail(&self, id: &str) -> anyhow::Result<impl Iterator<Item = String>> {
        let address = format!("ws{}/api/jobs/{id}/logs/tail", &self.address["http".len()..]);
        let mut request = address.into_client_request()?;
        request.headers_mut().extend(self.bearer().map(|value| (AUTHORIZATION, value)));
        let (mut socket, _) = tungstenite::client::connect_with_config(request, None, 0)?;
        let messages = std::iter::from_fn(move || socket.read().ok());
        Ok(messages.filter(|message| message.is_text()).map(|message| message.to_string()))
    }
}
