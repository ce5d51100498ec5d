//! Creates the HTTP clients that call other systems, with the certificates that they trust.

use std::path::Path;
use std::time::Duration;

use base64::Engine;
use percent_encoding::percent_decode_str;
use ureq::http::Uri;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};

/// The most that is read of another system's answer.
const MAX_ANSWER_BYTES: u64 = 1 << 30;

/// Chooses the implementation of cryptography for every TLS connection of the process.
pub(crate) fn install_tls_provider() {
    // Installing the provider fails only if one is already installed, so the result is ignored.
    #[expect(
        deprecated,
        reason = "it lacks post-quantum key exchange, but builds in seconds with only a C compiler"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Returns a client that trusts the system's root certificates, or `SSL_CERT_FILE`, and also those in `ca_file`.
pub(crate) fn agent(ca_file: Option<&Path>) -> Result<ureq::Agent, String> {
    install_tls_provider();
    let system = rustls_native_certs::load_native_certs().certs;
    let mut roots: Vec<_> = system.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    if let Some(path) = ca_file {
        let pem = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
        roots.extend(ureq::tls::parse_pem(&pem).filter_map(|item| match item {
            Ok(PemItem::Certificate(root)) => Some(root),
            _ => None,
        }));
        if roots.len() == system.len() {
            return Err(format!("{} holds no certificate in PEM form", path.display()));
        }
    }
    // A bare container has no roots of its own, so Mozilla's are built in.
    let roots = if roots.is_empty() { RootCerts::WebPki } else { roots.into() };
    let config = ureq::Agent::config_builder().http_status_as_error(false).max_redirects(0);
    let config = config.tls_config(TlsConfig::builder().root_certs(roots).build());
    Ok(config.timeout_connect(Some(Duration::from_secs(10))).build().into())
}

pub(crate) fn encode(text: &str) -> impl std::fmt::Display {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC)
}

/// A service at an HTTP or HTTPS address, with the credentials for basic authentication. `Display` shows only the host.
#[derive(Clone)]
pub(crate) struct Endpoint {
    agent: ureq::Agent,
    /// The address, without credentials.
    url: String,
    host: String,
    authorization: Option<String>,
    timeout: Duration,
}

impl Endpoint {
    /// Parses a URL, which may have `user:password@`. The error never repeats the URL.
    pub(crate) fn new(url: &str, ca_file: Option<&Path>, timeout: Duration) -> Result<Self, String> {
        let unreadable = "give a URL like https://user:password@host:port, and percent-encode any odd characters in the password";
        let (scheme, rest) =
            url.split_once("://").filter(|it| matches!(it.0, "http" | "https")).ok_or(unreadable)?;
        let (credentials, rest) =
            rest.rsplit_once('@').map_or((None, rest), |(before, after)| (Some(before), after));
        let url = format!("{scheme}://{}", rest.trim_end_matches('/'));
        let host = url
            .parse::<Uri>()
            .ok()
            .and_then(|uri| Some(uri.authority()?.to_string()))
            .filter(|it| !it.contains(','));
        let endpoint =
            Self { agent: agent(ca_file)?, url, host: host.ok_or(unreadable)?, authorization: None, timeout };
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        Ok(match credentials.map(|it| it.split_once(':').unwrap_or((it, ""))) {
            Some((user, password)) => endpoint.with_credentials(&decode(user), &decode(password)),
            None => endpoint,
        })
    }

    pub(crate) fn with_credentials(self, user: &str, password: &str) -> Self {
        let encoded = base64::prelude::BASE64_STANDARD.encode(format!("{user}:{password}"));
        Self { authorization: Some(format!("Basic {encoded}")), ..self }
    }

    /// Requests the address with `suffix` after it, and returns the status and the body. With a content type and a body,
    /// the request is a POST.
    pub(crate) fn call(&self, suffix: &str, body: Option<(&str, &[u8])>) -> Result<(u16, String), String> {
        let mut request = ureq::http::Request::builder().uri(format!("{}{suffix}", self.url));
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        let (agent, timeout) = (&self.agent, Some(self.timeout));
        let call = || {
            let mut response = match body {
                Some((kind, body)) => {
                    let request = request.method("POST").header("content-type", kind).body(body)?;
                    agent.run(agent.configure_request(request).timeout_global(timeout).build())
                }
                None => agent.run(agent.configure_request(request.body(())?).timeout_global(timeout).build()),
            }?;
            let text = response
                .body_mut()
                .with_config()
                .limit(MAX_ANSWER_BYTES)
                .lossy_utf8(true)
                .read_to_string()?;
            Ok((response.status().as_u16(), text))
        };
        call().map_err(|error: ureq::Error| format!("{self}: {error}"))
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.host)
    }
}

/// An address that is posted JSON documents. It may hold a secret, so `Debug` shows only the host.
#[derive(Clone)]
pub struct Webhook(Endpoint, &'static str);

impl Webhook {
    /// Parses an HTTP or HTTPS URL, which may have `user:password@`. The error never repeats the URL.
    pub fn new(url: &str) -> Result<Self, String> {
        Ok(Self(
            Endpoint::new(url, None, Duration::from_secs(10))?,
            if url.ends_with('/') { "/" } else { "" },
        ))
    }

    /// Posts a document, and fails unless the answer has a status of 2xx.
    pub fn post(&self, document: &serde_json::Value) -> Result<(), String> {
        match self.0.call(self.1, Some(("application/json", document.to_string().as_bytes())))? {
            (200..300, _) => Ok(()),
            (status, _) => Err(format!("{} answered {status}", self.0)),
        }
    }
}

impl std::fmt::Debug for Webhook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.0)
    }
}
