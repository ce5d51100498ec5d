//! Fetches tokens for SASL OAUTHBEARER with the client credentials grant of OAuth 2.0.
//!
//! librdkafka does this only when it is built with libcurl. The properties have librdkafka's names all the same.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use parking_lot::Mutex;
use rdkafka::bindings as native;
use rdkafka::error::RDKafkaErrorCode;
use serde_json::Value;

use crate::http::{Endpoint, encode};

const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Oidc {
    endpoint: Endpoint,
    client_id: String,
    scope: Option<String>,
    /// The names and values of the SASL extensions, in turn.
    extensions: Vec<CString>,
    token: Mutex<Option<Arc<Token>>>,
}

pub(super) struct Token {
    text: CString,
    pub(super) expires_ms: i64,
    renew_ms: i64,
}

impl Oidc {
    /// Takes the OIDC properties out of `properties`. Returns `None` unless they ask for that method.
    pub(super) fn take(
        properties: &mut BTreeMap<String, String>,
        ca_file: Option<&Path>,
    ) -> Result<Option<Self>, String> {
        let mut take = |name: &str| properties.remove(&format!("sasl.oauthbearer.{name}"));
        let (method, url) = (take("method"), take("token.endpoint.url"));
        if url.is_none() && !method.is_some_and(|method| method.eq_ignore_ascii_case("oidc")) {
            return Ok(None);
        }
        let (Some(url), Some(client_id), Some(secret)) = (url, take("client.id"), take("client.secret"))
        else {
            return Err("OIDC needs the properties sasl.oauthbearer.token.endpoint.url, .client.id and .client.secret".into());
        };
        let mut extensions = Vec::new();
        for pair in take("extensions").iter().flat_map(|list| list.split_terminator(',')) {
            let pair = pair.split_once('=').and_then(|(name, value)| {
                CString::new(name.trim()).ok().zip(CString::new(value.trim()).ok())
            });
            extensions.extend(<[_; 2]>::from(
                pair.ok_or("give sasl.oauthbearer.extensions as name=value,name=value")?,
            ));
        }
        let endpoint = Endpoint::new(&url, ca_file, TIMEOUT)?.with_credentials(&client_id, &secret);
        Ok(Some(Self { endpoint, client_id, scope: take("scope"), extensions, token: Mutex::default() }))
    }

    /// Returns a valid token. A new one is fetched once half of the last one's life has passed.
    pub(super) fn token(&self) -> Result<Arc<Token>, String> {
        let (mut held, now_ms) = (self.token.lock(), jiff::Timestamp::now().as_millisecond());
        if let Some(token) = held.as_ref().filter(|token| now_ms < token.renew_ms) {
            return Ok(Arc::clone(token));
        }
        let token = match (self.fetch(now_ms), held.as_ref().filter(|token| now_ms < token.expires_ms)) {
            (Ok(token), _) => token,
            // The old token still serves, and the next attempt is made halfway to its end.
            (Err(_), Some(old)) => {
                Token { text: old.text.clone(), renew_ms: now_ms.midpoint(old.expires_ms), ..**old }
            }
            (Err(cause), None) => return Err(format!("no OIDC token can be had: {cause}")),
        };
        Ok(Arc::clone(held.insert(token.into())))
    }

    fn fetch(&self, now_ms: i64) -> Result<Token, String> {
        let scope = self.scope.as_ref().map(|scope| format!("&scope={}", encode(scope)));
        let form = format!("grant_type=client_credentials{}", scope.unwrap_or_default());
        let (status, body) =
            self.endpoint.call("", Some(("application/x-www-form-urlencoded", form.as_bytes())))?;
        let answer: Value = serde_json::from_str(&body).unwrap_or_default();
        let Some(text) = answer["access_token"].as_str() else {
            return Err(format!(
                "{} answered {status} {}; check the client's id and secret",
                self.endpoint, answer["error"]
            ));
        };
        let claims =
            text.split('.').nth(1).and_then(|part| base64::prelude::BASE64_URL_SAFE_NO_PAD.decode(part).ok());
        let claims: Value =
            claims.and_then(|claims| serde_json::from_slice(&claims).ok()).unwrap_or_default();
        let stated_ms = answer["expires_in"].as_f64().map(|seconds| now_ms as f64 + seconds * 1000.0);
        let expires_ms = claims["exp"]
            .as_f64()
            .map(|seconds| seconds * 1000.0)
            .or(stated_ms)
            .ok_or("the token has no expiry")? as i64;
        let text = CString::new(text).map_err(|_| "the token is not text")?;
        Ok(Token { text, expires_ms, renew_ms: now_ms.midpoint(expires_ms) })
    }

    /// Gives a token to a client, which uses it for its next authentication.
    #[allow(unsafe_code, reason = "the crate's own way to set a token takes no extensions")]
    pub(super) fn give(&self, token: &Token, client: &rdkafka::client::NativeClient) -> Result<(), String> {
        let principal = CString::new(&*self.client_id).map_err(|_| "the client's id is not text")?;
        let mut extensions: Vec<_> = self.extensions.iter().map(|text| text.as_ptr()).collect();
        let mut error = [0u8; 512];
        // SAFETY: Every pointer is to a live value of the stated length, and librdkafka copies what it keeps.
        let code = unsafe {
            native::rd_kafka_oauthbearer_set_token(
                client.ptr(),
                token.text.as_ptr(),
                token.expires_ms,
                principal.as_ptr(),
                extensions.as_mut_ptr(),
                extensions.len(),
                error.as_mut_ptr().cast::<c_char>(),
                error.len(),
            )
        };
        match RDKafkaErrorCode::from(code) {
            RDKafkaErrorCode::NoError => Ok(()),
            _ => Err(format!(
                "librdkafka refuses the OIDC token: {}",
                CStr::from_bytes_until_nul(&error).unwrap_or_default().to_string_lossy()
            )),
        }
    }
}
