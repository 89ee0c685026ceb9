//! Checked downloads with a progress bar, for datasets and for pretrained models.

use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gradlo_core::bytes::replace_file;
use gradlo_core::{Error, ErrorKind, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sha2::{Digest, Sha256};
use ureq::config::RedirectAuthHeaders;
pub use ureq::http::{HeaderMap, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};

/// It trusts the system's certificates, and goes through the proxy that the environment names.
pub struct Client {
    agent: ureq::Agent,
    token: Option<String>,
}

impl Client {
    /// The token is sent as a bearer, and follows no redirect to another host.
    pub fn new(token: Option<String>) -> Self {
        #[allow(deprecated, reason = "the default provider is a large C library to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.unversioned_rustls_crypto_provider(provider).build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_per_read(Some(Duration::from_secs(300)));
        Self { agent: config.build().into(), token }
    }

    fn authorized<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        self.token.iter().fold(request, |request, token| {
            request.header("Authorization", format!("Bearer {token}"))
        })
    }

    /// The answer to a HEAD request, whatever its status. No redirect is followed.
    pub fn head(&self, address: &str) -> Result<(StatusCode, HeaderMap)> {
        let request = self.authorized(self.agent.head(address)).config();
        let response = request.max_redirects(0).http_status_as_error(false).build().call();
        let (parts, _) = response.map_err(|error| failed(address, error))?.into_parts();
        Ok((parts.status, parts.headers))
    }

    /// Lets `consume` read what is at the address.
    pub fn read(
        &self,
        address: &str,
        consume: impl FnOnce(&mut dyn Read) -> io::Result<()>,
    ) -> Result<()> {
        let response = self.authorized(self.agent.get(address)).call();
        let body = response.map_err(|error| failed(address, error))?.into_body();
        if !io::stderr().is_terminal() {
            eprintln!("gradlo: downloading {address}");
        }
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
        let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar
            .with_style(style.expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        bar.set_message(address.rsplit('/').next().unwrap_or(address).to_string());
        consume(&mut bar.wrap_read(body.into_reader())).map_err(|error| failed(address, error))
    }

    /// Lets `copy` turn what is at the address into a file, which exists only once that succeeds.
    pub fn save(
        &self,
        address: &str,
        path: &Path,
        copy: impl FnOnce(&mut dyn Read, &mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        self.read(address, |body| {
            replace_file(path, |file| copy(body, file)).map_err(io::Error::other)
        })
    }
}

/// The error of a download.
pub fn failed(address: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot download {address}: {cause}"))
}

/// Copies everything, and then fails unless it has the given SHA-256.
pub fn copy_checked(
    from: &mut dyn Read,
    to: &mut dyn Write,
    sha256: Option<&str>,
) -> io::Result<()> {
    let (mut hash, mut piece) = (Sha256::new(), vec![0; 1 << 18]);
    while let len @ 1.. = from.read(&mut piece)? {
        hash.update(&piece[..len]);
        to.write_all(&piece[..len])?;
    }
    let found = hex::encode(hash.finalize());
    match sha256.filter(|expected| *expected != found) {
        Some(expected) => {
            Err(io::Error::other(format!("its SHA-256 is {found} instead of {expected}")))
        }
        None => Ok(()),
    }
}
