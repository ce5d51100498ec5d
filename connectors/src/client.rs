//! A blocking HTTP client for a clicktally server. It retries network errors and the statuses 408, 429 and 5xx with
//! exponential backoff. Retries are harmless because the server deduplicates by id.

use std::fs::File;
use std::io::{self, Seek};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use serde_json::Value;
use ureq::Body;
use ureq::http::{Method, Request, Response, Uri};

use crate::http::{agent, encode};

const MAX_ANSWER_BYTES: u64 = 256 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The reason that a request to the server failed.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The URL is not an HTTP or HTTPS address, or it has a query string.
    #[error("--url: give the server's address, such as http://127.0.0.1:8080")]
    Url,
    /// The file of trusted certificates cannot be used.
    #[error("--ca-file: {0}")]
    Certificates(String),
    /// The server's certificate is not trusted.
    #[error("{0}; if a private CA signed the server's certificate, name the CA's with --ca-file")]
    Untrusted(String),
    /// The server gave a response that is neither a success nor worth retrying.
    #[error("the server answered {status}: {message}")]
    Refused {
        /// The HTTP status.
        status: u16,
        /// The error message from the response body.
        message: String,
    },
    /// The request kept failing until the time allowed for retries ran out.
    #[error("gave up on {server}: {cause}; it is safe to run the same command again")]
    GaveUp {
        /// The server's host and port.
        server: String,
        /// The error of the last attempt.
        cause: String,
    },
}

/// What a server has declared beyond the built-in fields.
#[derive(Debug, Default, serde::Deserialize)]
#[serde(default)]
pub struct ServerFields {
    /// The declared dimensions.
    pub dimensions: Vec<String>,
    /// The kept fields.
    pub keep: Vec<String>,
    /// The deployment's currency, and after it every other one that the server has seen.
    pub currencies: Vec<String>,
}

/// A client for one clicktally server.
pub struct Client {
    agent: ureq::Agent,
    url: String,
    /// The host and port, for messages. Unlike `url`, it never contains a password.
    server: String,
    token: Option<String>,
    /// How long a failing request is retried.
    patience: Duration,
    /// The time limit of a single attempt, if there is one.
    timeout: Option<Duration>,
}

impl Client {
    /// Creates a client that retries each request for up to `patience`. Any `token` is sent as a bearer token.
    pub fn new(url: &str, token: Option<String>, patience: Duration) -> Result<Self, ClientError> {
        let uri = url
            .parse::<Uri>()
            .ok()
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none());
        let server = uri
            .and_then(|uri| Some(uri.authority()?.as_str().rsplit('@').next()?.to_owned()))
            .ok_or(ClientError::Url)?;
        Ok(Self {
            agent: agent(None).map_err(ClientError::Certificates)?,
            url: url.trim_end_matches('/').to_owned(),
            server,
            token,
            patience,
            timeout: Some(Duration::from_secs(120)),
        })
    }

    /// Makes the client trust the certificates in a PEM file, besides the system's.
    pub fn trusting(self, ca_file: &std::path::Path) -> Result<Self, ClientError> {
        Ok(Self { agent: agent(Some(ca_file)).map_err(ClientError::Certificates)?, ..self })
    }

    /// Removes the time limit on an attempt, so that the client waits however long the server takes.
    pub fn unhurried(self) -> Self {
        Self { timeout: None, ..self }
    }

    /// Sets how long each request is retried.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Returns what the server has declared, which is nothing for a release that has no such route.
    pub fn fields(&self, warn: impl Fn(&str)) -> Result<ServerFields, ClientError> {
        match self.get("/v1/fields", &[], warn) {
            Err(ClientError::Refused { status: 404, .. }) => Ok(ServerFields::default()),
            answer => Ok(serde_json::from_value(answer?).unwrap_or_default()),
        }
    }

    /// Sends a file with `PUT`, or with `PATCH` unless it `is_whole`, and returns the JSON response.
    pub fn upload(
        &self,
        path: &str,
        is_whole: bool,
        query: &[(&str, &str)],
        body: &[u8],
        warn: impl Fn(&str),
    ) -> Result<Value, ClientError> {
        self.call(if is_whole { Method::PUT } else { Method::PATCH }, path, query, body, parse, warn)
    }

    /// Streams a GET response of any size into `file`, replacing its contents, and returns the response's epoch.
    pub fn download(
        &self,
        path: &str,
        query: &[(&str, &str)],
        file: &mut File,
        warn: impl Fn(&str),
    ) -> Result<u64, ClientError> {
        let save = |body: &mut dyn io::Read| {
            file.set_len(0).and_then(|()| file.rewind()).and_then(|()| io::copy(body, file)).map(drop)
        };
        self.stream(path, query, save, warn)
    }

    /// Passes a GET response of any size to `take`, again for each retry, and returns the response's epoch.
    pub fn stream(
        &self,
        path: &str,
        query: &[(&str, &str)],
        mut take: impl FnMut(&mut dyn io::Read) -> io::Result<()>,
        warn: impl Fn(&str),
    ) -> Result<u64, ClientError> {
        let read = |mut response: Response<Body>| {
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            let Some(epoch) = header("clicktally-epoch").and_then(|it| it.parse::<u64>().ok()) else {
                return parse(response);
            };
            header("clicktally-warning").inspect(|warning| warn(warning));
            take(&mut response.body_mut().as_reader())?;
            Ok(serde_json::json!({"epoch": epoch}))
        };
        Ok(self.call(Method::GET, path, query, b"", read, &warn)?["epoch"].as_u64().unwrap_or(0))
    }

    /// Posts JSON lines and returns the JSON response, even if the server rejected every row.
    ///
    /// `warn` is called once, before the first retry.
    pub fn post(
        &self,
        path: &str,
        query: &[(&str, &str)],
        body: &[u8],
        warn: impl Fn(&str),
    ) -> Result<Value, ClientError> {
        self.call(Method::POST, path, query, body, parse, warn)
    }

    /// Sends a GET request and returns the JSON response.
    pub fn get(&self, path: &str, query: &[(&str, &str)], warn: impl Fn(&str)) -> Result<Value, ClientError> {
        self.call(Method::GET, path, query, b"", parse, warn)
    }

    /// Returns the resource at `path/id`.
    pub fn get_one(&self, path: &str, id: &str, warn: impl Fn(&str)) -> Result<Value, ClientError> {
        self.get(&format!("{path}/{}", encode(id)), &[], warn)
    }

    /// Creates or replaces the resource at `path/id` with the JSON value `thing`.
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

    /// Deletes the resource at `path/id`.
    pub fn delete(&self, path: &str, id: &str, warn: impl Fn(&str)) -> Result<Value, ClientError> {
        self.call(Method::DELETE, &format!("{path}/{}", encode(id)), &[], b"", parse, warn)
    }

    /// Sends a request with retries. A response succeeds if it has an epoch and the status 200 or 400; a 400 with an
    /// epoch means that every row was rejected.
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
                        let cure =
                            if status == 401 { "; give it as --token or CLICKTALLY_TOKEN" } else { "" };
                        return Err(ClientError::Refused { status, message: message + cure });
                    }
                    (format!("{status}: {message}"), asked)
                }
                Err(error) if error.to_string().contains("invalid peer certificate") => {
                    return Err(ClientError::Untrusted(format!("{}: {error}", self.server)));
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

    /// Sends the request once. Returns the status, the body, and the delay that a `Retry-After` header asks for.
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
        // With `Expect`, a server can refuse a large body with a status up front instead of closing the connection.
        if body.len() > 4 << 20 {
            request = request.header("expect", "100-continue");
        }
        let response = if matches!(*method, Method::POST | Method::PUT | Method::PATCH) {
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

/// Reads a response body as JSON. A body that is not JSON becomes `null`.
fn parse(mut response: Response<Body>) -> Result<Value, ureq::Error> {
    Ok(serde_json::from_slice(&response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?)
        .unwrap_or_default())
}
