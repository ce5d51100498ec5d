//! Calls a clicktally server, and retries what may be retried. Ids make a retry harmless.

use std::fs::File;
use std::io::{self, Seek};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use serde_json::Value;
use ureq::Body;
use ureq::http::{Method, Request, Response, Uri};

const MAX_ANSWER_BYTES: u64 = 256 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A request that did not go through.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The URL is not one.
    #[error("--url: give the server's address, such as http://127.0.0.1:8080")]
    Url,
    /// The server said no.
    #[error("the server answered {status}: {message}")]
    Refused {
        /// The HTTP status.
        status: u16,
        /// Its reason.
        message: String,
    },
    /// Retries did not help.
    #[error("gave up on {server}: {cause}; it is safe to run the same command again")]
    GaveUp {
        /// The host and port.
        server: String,
        /// The last failure.
        cause: String,
    },
}

/// A server to call.
pub struct Client {
    agent: ureq::Agent,
    url: String,
    /// The URL without any password in it, for messages.
    server: String,
    token: Option<String>,
    patience: Duration,
    /// For one attempt.
    timeout: Option<Duration>,
}

impl Client {
    /// Each request is retried for as long as `patience`.
    pub fn new(url: &str, token: Option<String>, patience: Duration) -> Result<Self, ClientError> {
        let uri = url
            .parse::<Uri>()
            .ok()
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none());
        let server = uri
            .and_then(|uri| Some(uri.authority()?.as_str().rsplit('@').next()?.to_owned()))
            .ok_or(ClientError::Url)?;
        // It fails only if there is a provider already.
        #[expect(
            deprecated,
            reason = "it lacks post-quantum key exchange, but builds in seconds with only a C compiler"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let agent = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(10)));
        Ok(Self {
            agent: agent.build().into(),
            url: url.trim_end_matches('/').to_owned(),
            server,
            token,
            patience,
            timeout: Some(Duration::from_secs(120)),
        })
    }

    /// Waits for an answer however long the server works on it.
    pub fn unhurried(self) -> Self {
        Self { timeout: None, ..self }
    }

    /// Retries for as long as `patience`.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Gets an answer of any size into a file, and gives its epoch.
    pub fn download(
        &self,
        path: &str,
        query: &[(&str, &str)],
        file: &mut File,
        warn: impl Fn(&str),
    ) -> Result<u64, ClientError> {
        let read = |mut response: Response<Body>| {
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            let Some(epoch) = header("clicktally-epoch").and_then(|it| it.parse::<u64>().ok()) else {
                return parse(response);
            };
            header("clicktally-warning").inspect(|warning| warn(warning));
            file.set_len(0)
                .and_then(|()| file.rewind())
                .and_then(|()| io::copy(&mut response.body_mut().as_reader(), file))?;
            Ok(serde_json::json!({"epoch": epoch}))
        };
        Ok(self.call(Method::GET, path, query, b"", read, &warn)?["epoch"].as_u64().unwrap_or(0))
    }

    /// Posts JSON lines and returns the answer, also one that rejects every row. `warn` hears of the first retry.
    pub fn post(
        &self,
        path: &str,
        query: &[(&str, &str)],
        body: &[u8],
        warn: impl Fn(&str),
    ) -> Result<Value, ClientError> {
        self.call(Method::POST, path, query, body, parse, warn)
    }

    /// Gets an answer.
    pub fn get(&self, path: &str, query: &[(&str, &str)], warn: impl Fn(&str)) -> Result<Value, ClientError> {
        self.call(Method::GET, path, query, b"", parse, warn)
    }

    /// Sets the thing with this `id` under `path`.
    pub fn put(
        &self,
        path: &str,
        id: &str,
        thing: &Value,
        warn: impl Fn(&str),
    ) -> Result<Value, ClientError> {
        self.call(
            Method::PUT,
            &format!("{path}/{}", encode(id)),
            &[],
            thing.to_string().as_bytes(),
            parse,
            warn,
        )
    }

    /// Deletes the thing with this `id` under `path`.
    pub fn delete(&self, path: &str, id: &str, warn: impl Fn(&str)) -> Result<Value, ClientError> {
        self.call(Method::DELETE, &format!("{path}/{}", encode(id)), &[], b"", parse, warn)
    }

    fn call(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: &[u8],
        mut read: impl FnMut(Response<Body>) -> Result<Value, ureq::Error>,
        warn: impl Fn(&str),
    ) -> Result<Value, ClientError> {
        let query: Vec<_> = query.iter().map(|(name, value)| format!("{name}={}", encode(value))).collect();
        let url = format!("{}{path}{}{}", self.url, if query.is_empty() { "" } else { "?" }, query.join("&"));
        let backoff = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE);
        let (start, mut pauses) = (Instant::now(), backoff.without_max_times().build());
        loop {
            let (cause, asked) = match self.attempt(&method, &url, body, &mut read) {
                Ok((200 | 400, answer, _)) if answer["epoch"].is_u64() => return Ok(answer),
                Ok((status, answer, asked)) => {
                    let message = answer["error"]["message"]
                        .as_str()
                        .unwrap_or("this is not clicktally's answer")
                        .to_owned();
                    if !matches!(status, 408 | 429 | 500..) {
                        return Err(ClientError::Refused { status, message });
                    }
                    (format!("{status}: {message}"), asked)
                }
                Err(error) => (error.to_string(), Duration::ZERO),
            };
            let Some(pause) = pauses.next().filter(|_| start.elapsed() < self.patience) else {
                return Err(ClientError::GaveUp { server: self.server.clone(), cause });
            };
            if pause == FIRST_PAUSE {
                warn(&format!("{}: {cause}; retrying for up to {} s", self.server, self.patience.as_secs()));
            }
            std::thread::sleep(pause.max(asked).min(LONGEST_PAUSE));
        }
    }

    /// The status, the answer, and how long the server asks to be left alone.
    fn attempt(
        &self,
        method: &Method,
        url: &str,
        body: &[u8],
        read: impl FnOnce(Response<Body>) -> Result<Value, ureq::Error>,
    ) -> Result<(u16, Value, Duration), ureq::Error> {
        let mut request =
            Request::builder().method(method).uri(url).header("content-type", "application/x-ndjson");
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        // A server that will refuse a large body says so at once, and not by closing the connection.
        if body.len() > 4 << 20 {
            request = request.header("expect", "100-continue");
        }
        let response = if matches!(*method, Method::POST | Method::PUT) {
            self.agent
                .run(self.agent.configure_request(request.body(body)?).timeout_global(self.timeout).build())
        } else {
            self.agent
                .run(self.agent.configure_request(request.body(())?).timeout_global(self.timeout).build())
        }?;
        let asked =
            response.headers().get("retry-after").and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        Ok((response.status().as_u16(), read(response)?, Duration::from_secs(asked.unwrap_or(0))))
    }
}

fn parse(mut response: Response<Body>) -> Result<Value, ureq::Error> {
    Ok(serde_json::from_slice(&response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?)
        .unwrap_or_default())
}

fn encode(text: &str) -> impl std::fmt::Display {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC)
}
