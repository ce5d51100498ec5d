//! Signs and verifies the links by which a server collects clicks and impressions. `docs/links.md` has the scheme.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ring::hmac;

use super::read::parse_time;

/// The most bytes in a link's query.
const MAX_LINK_BYTES: usize = 8192;
const LEAST_SECRET_BYTES: usize = 16;
/// The parameters that other sites append to a link. They are ignored if they follow the signature.
const APPENDED: [&str; 17] = [
    "utm_",
    "mc_",
    "gad_",
    "_gl",
    "_ga",
    "_hs",
    "mkt_tok",
    "fbclid",
    "igshid",
    "gclid",
    "gbraid",
    "wbraid",
    "dclid",
    "msclkid",
    "ttclid",
    "twclid",
    "li_fat_id",
];
/// The characters of a landing page that cannot stand in a `Location` header.
const UNSAFE: &AsciiSet = &CONTROLS.add(b' ');

/// Why a link is not one that was signed, or cannot be signed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadLink {
    /// The query is too long.
    #[error("the link's query is over the limit of {MAX_LINK_BYTES} bytes; give it fewer fields")]
    TooLong,
    /// The signature is missing, or matches no secret.
    #[error(
        "the link is not one that was signed: it has been changed or cut short, or its secret has been withdrawn"
    )]
    Signature,
    /// A name is given twice, or a name or a value has a control character.
    #[error("the link gives {0:?} twice, or with a control character such as a line break")]
    Field(String),
    /// The landing page is missing, or is no address that a browser may be sent to.
    #[error("the landing page must be a whole address, such as https://shop.example/shoes")]
    Landing,
    /// `expires` is no time.
    #[error("expires must be a time in Unix seconds")]
    Expires,
}

/// What a link is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LinkKind {
    /// The link records a click, and leads to a landing page.
    Redirect,
    /// The link records an impression, and is an image.
    Pixel,
}

impl LinkKind {
    /// Returns the path of the route, which the signature covers too.
    pub fn path(self) -> &'static str {
        match self {
            Self::Redirect => "/v1/redirect",
            Self::Pixel => "/v1/pixel",
        }
    }
}

/// The contents of a link.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Link {
    /// What the link is for.
    pub kind: LinkKind,
    /// The landing page, which only a redirect has, in a form that fits a header.
    pub landing: Option<String>,
    /// The time from which the link records nothing, in Unix seconds.
    pub expires: Option<i64>,
    /// The fields of the event.
    pub fields: BTreeMap<String, String>,
}

impl Link {
    fn new(kind: LinkKind, mut fields: BTreeMap<String, String>) -> Result<Self, BadLink> {
        let is_address = |text: &&String| {
            let (scheme, rest) = text.split_once("://").unwrap_or_default();
            let is_scheme = scheme.starts_with(|c: char| c.is_ascii_alphabetic())
                && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
            is_scheme
                && !rest.is_empty()
                && !["javascript", "data", "vbscript", "file"].contains(&&*scheme.to_ascii_lowercase())
        };
        let landing = fields.remove("to");
        let landing = (kind == LinkKind::Redirect)
            .then(|| landing.as_ref().filter(is_address).ok_or(BadLink::Landing))
            .transpose()?;
        let seconds =
            |text: String| parse_time(&text, &TimeZone::UTC).map(|ms| ms / 1000).ok_or(BadLink::Expires);
        let expires = fields.remove("expires").filter(|text| !text.is_empty()).map(seconds).transpose()?;
        Ok(Self {
            kind,
            landing: landing.map(|text| utf8_percent_encode(text, UNSAFE).to_string()),
            expires,
            fields,
        })
    }
}

/// The secrets that links may be signed with. The first one signs.
#[derive(Clone)]
pub struct LinkSecrets(Vec<hmac::Key>);

impl LinkSecrets {
    /// Fails, with a message for the user, unless there is a secret and each is long enough.
    pub fn new(secrets: &[String]) -> Result<Self, String> {
        if secrets.is_empty() || secrets.iter().any(|secret| secret.trim().len() < LEAST_SECRET_BYTES) {
            return Err(format!(
                "give a secret of {LEAST_SECRET_BYTES} or more characters, or several with commas between them"
            ));
        }
        Ok(Self(
            secrets
                .iter()
                .map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret.trim().as_bytes()))
                .collect(),
        ))
    }

    /// Returns the path and the query of a signed link. Its `parameters` include `to` and `expires`.
    pub fn sign(&self, kind: LinkKind, parameters: &[(String, String)]) -> Result<String, BadLink> {
        let mut query = form_urlencoded::Serializer::new(String::new());
        let signature = self.signature(&message(kind, &sorted(parameters.iter().cloned())?));
        let query = query.extend_pairs(parameters).append_pair("sig", &signature).finish();
        self.verify(kind, &query).map(|_| format!("{}?{query}", kind.path()))
    }

    /// Returns the contents of the link with this query, if one of the secrets has signed them.
    pub fn verify(&self, kind: LinkKind, query: &str) -> Result<Link, BadLink> {
        if query.len() > MAX_LINK_BYTES {
            return Err(BadLink::TooLong);
        }
        let mut is_after = false;
        let pairs = form_urlencoded::parse(query.as_bytes()).into_owned().filter(|(name, _)| {
            is_after |= name == "sig";
            !(is_after && APPENDED.iter().any(|start| name.starts_with(start)))
        });
        let mut fields = sorted(pairs)?;
        let signature = fields.remove("sig").unwrap_or_default();
        if self.is_signature(&message(kind, &fields), &signature) {
            Link::new(kind, fields)
        } else {
            Err(BadLink::Signature)
        }
    }

    /// Returns the signature of a message, in hex.
    pub fn signature(&self, message: &[u8]) -> String {
        hmac::sign(&self.0[0], message).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Returns whether any of the secrets gives a message this signature. The comparison takes constant time.
    pub fn is_signature(&self, message: &[u8], hex: &str) -> bool {
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let bytes =
            hex.as_bytes().chunks(2).map(|pair| Some((digit(pair[0])? << 4 | digit(*pair.get(1)?)?) as u8));
        bytes
            .collect::<Option<Vec<_>>>()
            .is_some_and(|tag| self.0.iter().any(|key| hmac::verify(key, message, &tag).is_ok()))
    }
}

fn sorted(pairs: impl Iterator<Item = (String, String)>) -> Result<BTreeMap<String, String>, BadLink> {
    let mut fields = BTreeMap::new();
    for (name, value) in pairs {
        if fields.contains_key(&name) || [&name, &value].iter().any(|text| text.contains(char::is_control)) {
            return Err(BadLink::Field(name.chars().take(100).collect()));
        }
        fields.insert(name, value);
    }
    Ok(fields)
}

/// Returns what is signed: the path, and each name and each value, with a line feed between any two.
fn message(kind: LinkKind, fields: &BTreeMap<String, String>) -> Vec<u8> {
    let parts = fields.iter().flat_map(|(name, value)| ["\n", name, "\n", value]);
    String::from_iter([kind.path()].into_iter().chain(parts)).into_bytes()
}
