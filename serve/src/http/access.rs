//! Access control: bearer tokens and their scopes, and the checks on requests from web pages of other origins.

use std::net::{IpAddr, SocketAddr};

use clicktally_app::Hidden;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use warp::http::header::{AUTHORIZATION, HOST, ORIGIN};
use warp::http::uri::Authority;
use warp::http::{HeaderMap, HeaderValue};

use super::error::{ApiError, Code};

const MIN_TOKEN_BYTES: usize = 16;

/// A permission that a token grants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// Allows posting events.
    Ingest,
    /// Allows every `GET`, and `POST /v1/lookup`.
    Read,
    /// Allows everything, including corrections.
    Admin,
}

/// The permission that a route requires of its caller.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// No token is required.
    Nothing,
    /// No token is required, and any origin may ask. The handler checks the signature of the query.
    Signature,
    /// Any known token.
    AnyToken,
    /// The read scope. A token that is limited to an advertiser is accepted, and sees only that advertiser's rows.
    OwnRows,
    /// The given scope, on a token that is not limited to an advertiser.
    All(Scope),
}

/// The reason why access settings were refused as unsafe or invalid.
#[derive(Debug, thiserror::Error)]
pub enum BadAccess {
    /// The address is not loopback and there are no tokens, so anybody who can reach it could change what is billed.
    #[error(
        "{0} is not a loopback address; add [[tokens]] to the config file, or pass --insecure to serve without any"
    )]
    Exposed(SocketAddr),
    /// A token is short enough to be guessed, or has characters that cannot be sent in a header.
    #[error(
        "a token needs {MIN_TOKEN_BYTES} or more printable ASCII characters; make one with `openssl rand -hex 32`"
    )]
    WeakToken,
    /// A token has no scope, or is limited to an advertiser and has a scope other than read.
    #[error(
        "a token needs at least one scope, and one that is limited to an advertiser can have only \"read\""
    )]
    Scopes,
    /// Two tokens have the same secret.
    #[error("two tokens are the same; give each its own")]
    Repeated,
    /// An allowed origin is malformed or has a wildcard, so it would never match a browser's `Origin` header.
    #[error("--allow-origin: {0:?} is not an origin, such as https://dashboard.example.com")]
    Origin(String),
}

/// A bearer token and its permissions. Only the secret's hash is stored, and hashes are compared in constant time.
pub struct Token {
    hash: blake3::Hash,
    scopes: Vec<Scope>,
    caller: Caller,
}

/// What a token says about its holder. Without tokens, every caller has the default.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Caller {
    /// The name that is logged with the caller's changes.
    pub(crate) name: Option<String>,
    /// The only advertiser whose rows the caller may read.
    pub(crate) advertiser: Option<String>,
    pub(crate) hidden: Hidden,
    hash: Option<blake3::Hash>,
}

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Token").field("scopes", &self.scopes).finish_non_exhaustive()
    }
}

impl Token {
    /// Returns a text that is the same for two tokens only if their secrets and their permissions are. It holds the
    /// secret's hash, so it must not be logged.
    pub fn fingerprint(&self) -> String {
        format!("{} {:?} {:?}", self.hash, self.scopes, self.caller)
    }

    /// Creates a token, or fails if the secret is weak or the scopes are invalid. With an `advertiser`, the token can
    /// read only rows with that `advertiser_id`.
    pub fn new(secret: &str, scopes: Vec<Scope>, advertiser: Option<String>) -> Result<Self, BadAccess> {
        if secret.len() < MIN_TOKEN_BYTES || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(BadAccess::WeakToken);
        }
        if scopes.is_empty() || (advertiser.is_some() && scopes != [Scope::Read]) {
            return Err(BadAccess::Scopes);
        }
        let hash = blake3::hash(secret.as_bytes());
        Ok(Self { hash, scopes, caller: Caller { advertiser, hash: Some(hash), ..Caller::default() } })
    }

    /// Gives the token a name, which is logged with each change that it makes, and fields that it never sees.
    pub fn with(self, name: Option<String>, hidden: Hidden) -> Self {
        Self { caller: Caller { name, hidden, ..self.caller }, ..self }
    }
}

/// A server's access rules: the tokens that it accepts and the web origins that it allows.
#[derive(Debug)]
pub struct Access {
    tokens: Vec<Token>,
    origins: Vec<String>,
    is_insecure: bool,
}

impl Access {
    /// Validates the access settings. Without tokens everybody may do everything, so `listen` must then be a loopback
    /// address, unless `is_insecure` is set.
    pub fn new(
        listen: SocketAddr,
        tokens: Vec<Token>,
        origins: &[String],
        is_insecure: bool,
    ) -> Result<Self, BadAccess> {
        if tokens.is_empty() && !is_insecure && !listen.ip().to_canonical().is_loopback() {
            return Err(BadAccess::Exposed(listen));
        }
        if tokens
            .iter()
            .enumerate()
            .any(|(index, token)| tokens[..index].iter().any(|other| other.hash == token.hash))
        {
            return Err(BadAccess::Repeated);
        }
        let origins = origins.iter().map(|origin| origin.trim_end_matches('/').to_ascii_lowercase());
        let origins = origins.map(|origin| match authority(&origin).map(str::parse::<Authority>) {
            Some(Ok(_)) if !origin.contains('*') => Ok(origin),
            _ => Err(BadAccess::Origin(origin)),
        });
        Ok(Self { tokens, origins: origins.collect::<Result<_, _>>()?, is_insecure })
    }

    /// Refuses a request from a page of another origin, unless that origin is allowed. Returns an allowed origin for
    /// the CORS headers, or `None` if the request needs no such headers.
    pub(crate) fn check_origin(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, ApiError> {
        let host = headers.get(HOST).map(|host| host.to_str().unwrap_or("?"));
        // With DNS rebinding, a page points its own host name at this machine and passes as same-origin. Such a page
        // has no token, so only a server without tokens needs to check the host name.
        if self.tokens.is_empty() && !self.is_insecure && host.is_some_and(|host| !self.is_own_name(host)) {
            return Err(Code::Forbidden.because(
                "a server without tokens answers only to localhost or an IP address; add [[tokens]]",
            ));
        }
        let Some(header) = headers.get(ORIGIN) else { return Ok(None) };
        let origin = header.to_str().unwrap_or_default();
        if self.origins.iter().any(|allowed| allowed == origin) {
            Ok(Some(header.clone()))
        } else if host.is_some() && authority(origin) == host {
            Ok(None)
        } else {
            Err(Code::Forbidden.because("pages on this origin are not allowed; name it with --allow-origin"))
        }
    }

    /// Refuses a caller whose token does not meet `need`. Returns what the token says about the caller.
    pub(crate) fn authorize(&self, need: Need, headers: &HeaderMap) -> Result<Caller, ApiError> {
        if self.tokens.is_empty() || matches!(need, Need::Nothing | Need::Signature) {
            return Ok(Caller::default());
        }
        let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let hash = credentials
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, it)| blake3::hash(it.trim().as_bytes()));
        let token = self.tokens.iter().find(|token| Some(token.hash) == hash);
        let token = token
            .ok_or_else(|| Code::Unauthorized.because("send a known token as `Authorization: Bearer …`"))?;
        let scope = match need {
            Need::All(scope) => scope,
            Need::OwnRows => Scope::Read,
            Need::Nothing | Need::Signature | Need::AnyToken => return Ok(token.caller.clone()),
        };
        if !token.scopes.iter().any(|&held| held == scope || held == Scope::Admin) {
            return Err(Code::Forbidden
                .because(format!("this needs a token with the {scope:?} scope").to_lowercase()));
        }
        if token.caller.advertiser.is_some() && need != Need::OwnRows {
            return Err(
                Code::Forbidden.because("this covers all advertisers, and the token is limited to one")
            );
        }
        Ok(token.caller.clone())
    }

    /// Returns whether a caller who was allowed to read under other settings may go on reading the same.
    pub(crate) fn still_allows(&self, caller: &Caller) -> bool {
        let may_read = |token: &Token| token.scopes.iter().any(|scope| *scope != Scope::Ingest);
        let is_same = |it: &Caller| (it.hash, &it.advertiser) == (caller.hash, &caller.advertiser);
        self.tokens.is_empty() || self.tokens.iter().any(|token| is_same(&token.caller) && may_read(token))
    }

    /// Returns every scope that a caller has, including those that `admin` implies.
    pub(crate) fn scopes_of(&self, caller: &Caller) -> Vec<Scope> {
        match self.tokens.iter().find(|token| token.caller.hash == caller.hash) {
            Some(token) if !token.scopes.contains(&Scope::Admin) => token.scopes.clone(),
            None if self.has_tokens() => Vec::new(),
            _ => vec![Scope::Ingest, Scope::Read, Scope::Admin],
        }
    }

    /// Returns whether a caller needs a token.
    pub(crate) fn has_tokens(&self) -> bool {
        !self.tokens.is_empty()
    }

    /// Returns whether a `Host` header names `localhost`, an IP address, or the host of an allowed origin.
    fn is_own_name(&self, host: &str) -> bool {
        let is_local = |name: &str| {
            name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        };
        host.parse::<Authority>().is_ok_and(|it| is_local(it.host()))
            || self.origins.iter().any(|it| authority(it) == Some(host))
    }
}

/// Returns the host and port of an HTTP or HTTPS origin.
fn authority(origin: &str) -> Option<&str> {
    origin.strip_prefix("http://").or_else(|| origin.strip_prefix("https://"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_off_loopback_needs_tokens_or_insecure() {
        let token = || vec![Token::new("0123456789abcdef", vec![Scope::Read], None).unwrap()];
        let is_taken = |listen: &str, tokens, is_insecure| {
            Access::new(listen.parse().unwrap(), tokens, &[], is_insecure).is_ok()
        };
        assert!(is_taken("127.0.0.1:80", vec![], false) && is_taken("[::1]:80", vec![], false));
        assert!(!is_taken("0.0.0.0:80", vec![], false) && !is_taken("[::]:80", vec![], false));
        assert!(is_taken("0.0.0.0:80", token(), false) && is_taken("0.0.0.0:80", vec![], true));
    }
}
