//! API errors, and how the errors of the other crates map to them.
//!
//! Clients receive an error as `{"error": {"code", "message"}}`.

use std::io::ErrorKind;

use clicktally_app::{CloseError, InvoicingError};
use clicktally_connectors::{BadQuery, Problem, ReadError};
use clicktally_dataflow::QueryError;
use clicktally_engine::service::{AuditError, InvoiceError, NoEpoch, Refusal, Unavailable};
use clicktally_engine::{BillingError, MixedCurrency};
use warp::http::StatusCode;

/// A kind of error: its HTTP status, and the machine-readable code by which clients tell errors apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Code(pub(crate) StatusCode, pub(crate) &'static str);

#[allow(non_upper_case_globals, reason = "they are used as variants")]
impl Code {
    pub(crate) const BadParameter: Self = Self(StatusCode::BAD_REQUEST, "bad_parameter");
    pub(crate) const BadBody: Self = Self(StatusCode::BAD_REQUEST, "bad_body");
    pub(crate) const BadLink: Self = Self(StatusCode::BAD_REQUEST, "bad_link");
    pub(crate) const AllRejected: Self = Self(StatusCode::BAD_REQUEST, "all_rejected");
    pub(crate) const TooManyRows: Self = Self(StatusCode::BAD_REQUEST, "too_many_rows");
    pub(crate) const TooManyClicks: Self = Self(StatusCode::BAD_REQUEST, "too_many_clicks");
    pub(crate) const MixedCurrency: Self = Self(StatusCode::BAD_REQUEST, "mixed_currency");
    pub(crate) const Unauthorized: Self = Self(StatusCode::UNAUTHORIZED, "unauthorized");
    pub(crate) const Forbidden: Self = Self(StatusCode::FORBIDDEN, "forbidden");
    pub(crate) const NotFound: Self = Self(StatusCode::NOT_FOUND, "not_found");
    pub(crate) const BadMethod: Self = Self(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed");
    pub(crate) const Timeout: Self = Self(StatusCode::REQUEST_TIMEOUT, "timeout");
    pub(crate) const TooSlow: Self = Self(StatusCode::REQUEST_TIMEOUT, "too_slow");
    pub(crate) const Conflict: Self = Self(StatusCode::CONFLICT, "conflict");
    pub(crate) const Changed: Self = Self(StatusCode::CONFLICT, "changed");
    pub(crate) const Expired: Self = Self(StatusCode::CONFLICT, "expired");
    pub(crate) const NotSettled: Self = Self(StatusCode::CONFLICT, "not_settled");
    pub(crate) const Drift: Self = Self(StatusCode::CONFLICT, "drift");
    pub(crate) const NotClosed: Self = Self(StatusCode::CONFLICT, "not_closed");
    pub(crate) const Gone: Self = Self(StatusCode::GONE, "gone");
    pub(crate) const TooLarge: Self = Self(StatusCode::PAYLOAD_TOO_LARGE, "too_large");
    pub(crate) const BadEncoding: Self = Self(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_encoding");
    pub(crate) const ConnectionsFull: Self = Self(StatusCode::TOO_MANY_REQUESTS, "connections_full");
    pub(crate) const BodiesFull: Self = Self(StatusCode::TOO_MANY_REQUESTS, "bodies_full");
    pub(crate) const QueueFull: Self = Self(StatusCode::TOO_MANY_REQUESTS, "queue_full");
    pub(crate) const DeliveriesShed: Self = Self(StatusCode::TOO_MANY_REQUESTS, "deliveries_shed");
    pub(crate) const ReadsFull: Self = Self(StatusCode::TOO_MANY_REQUESTS, "reads_full");
    pub(crate) const SubscribersFull: Self = Self(StatusCode::TOO_MANY_REQUESTS, "subscribers_full");
    pub(crate) const AnswersFull: Self = Self(StatusCode::TOO_MANY_REQUESTS, "answers_full");
    pub(crate) const Internal: Self = Self(StatusCode::INTERNAL_SERVER_ERROR, "internal");
    pub(crate) const Recovering: Self = Self(StatusCode::SERVICE_UNAVAILABLE, "recovering");
    pub(crate) const PeerMissing: Self = Self(StatusCode::SERVICE_UNAVAILABLE, "peer_missing");
    pub(crate) const KafkaFailing: Self = Self(StatusCode::SERVICE_UNAVAILABLE, "kafka_failing");
    pub(crate) const ArchiveFailing: Self = Self(StatusCode::SERVICE_UNAVAILABLE, "archive_failing");
    pub(crate) const LogUnwritable: Self = Self(StatusCode::SERVICE_UNAVAILABLE, "log_unwritable");
    pub(crate) const NoWriter: Self = Self(StatusCode::SERVICE_UNAVAILABLE, "no_writer");
    pub(crate) const Behind: Self = Self(StatusCode::SERVICE_UNAVAILABLE, "behind");
    pub(crate) const ShuttingDown: Self = Self(StatusCode::SERVICE_UNAVAILABLE, "shutting_down");

    /// Returns an error with this code and `message`.
    pub(crate) fn because(self, message: impl ToString) -> ApiError {
        ApiError { code: self, message: message.to_string() }
    }
}

/// The failure of a request: an HTTP status, a machine-readable code and a message.
#[derive(Debug)]
pub(crate) struct ApiError {
    pub(crate) code: Code,
    pub(crate) message: String,
}

impl ApiError {
    pub(crate) fn detail(&self) -> ErrorDetail {
        ErrorDetail { code: self.code.1, message: self.message.clone() }
    }
}

/// The body of every error response.
#[derive(serde::Serialize, utoipa::ToSchema)]
#[schema(as = Error)]
pub(crate) struct ErrorAnswer {
    pub(crate) error: ErrorDetail,
}

/// An error, with a machine-readable `code` and a human-readable `message`.
#[derive(serde::Serialize, utoipa::ToSchema)]
pub(crate) struct ErrorDetail {
    code: &'static str,
    message: String,
}

impl From<BadQuery> for ApiError {
    fn from(error: BadQuery) -> Self {
        Code::BadParameter.because(error)
    }
}

impl From<QueryError> for ApiError {
    fn from(error: QueryError) -> Self {
        match error {
            QueryError::TooManyRows(_) => Code::TooManyRows,
            QueryError::TooFine { .. } => Code::Gone,
            QueryError::Store(error) if is_disk_full(&error) => return error.into(),
            QueryError::Store(ref error) => {
                tracing::error!(%error, "a read failed");
                Code::Internal
            }
        }
        .because(error)
    }
}

impl From<NoEpoch> for ApiError {
    fn from(error: NoEpoch) -> Self {
        if matches!(error, NoEpoch::Gone { .. }) { Code::Gone } else { Code::BadParameter }
            .because(format!("as_of: {error}"))
    }
}

impl From<ReadError> for ApiError {
    fn from(error: ReadError) -> Self {
        match error.problem {
            Problem::Io(cause) if cause.kind() == ErrorKind::FileTooLarge => Code::TooLarge.because(cause),
            // The error's own message suggests a command-line flag, which an HTTP request cannot pass.
            Problem::MissingColumn { wanted, found, .. } => Code::BadBody.because(format!(
                "{wanted}; the columns found are: {found}. Rename them, or use the reading flags of `clicktally send`, `correct` or `catalog`"
            )),
            problem => Code::BadBody.because(problem),
        }
    }
}

impl From<Unavailable> for ApiError {
    fn from(error: Unavailable) -> Self {
        let code = match error {
            Unavailable::Full | Unavailable::Overtaken => Code::QueueFull,
            Unavailable::Shed => Code::DeliveriesShed,
            Unavailable::Disk(_) | Unavailable::SharedLog(_) => Code::LogUnwritable,
            Unavailable::Closed => Code::ShuttingDown,
            Unavailable::Unarchived(_) => Code::ArchiveFailing,
            Unavailable::Refused(
                Refusal::Conflict(_) | Refusal::NotInForce(_) | Refusal::UsedReplacement { .. },
            )
            | Unavailable::Overlap(_) => Code::Conflict,
            Unavailable::Refused(Refusal::Expired { .. } | Refusal::Deleted { .. }) => Code::Expired,
            Unavailable::Forgotten(_) => Code::Gone,
            Unavailable::Refused(_) | Unavailable::TooManyBudgets | Unavailable::TooManyErased => {
                Code::BadBody
            }
            Unavailable::NoSuchCorrection(_) => Code::NotFound,
            Unavailable::TooManyRows(_)
            | Unavailable::StatementTooLarge(_)
            | Unavailable::CatalogTooLarge(_) => Code::TooLarge,
            Unavailable::WrongDate(_) | Unavailable::ReferencePlan => Code::Conflict,
        };
        code.because(error)
    }
}

impl From<std::io::Error> for ApiError {
    fn from(error: std::io::Error) -> Self {
        if is_disk_full(&error) {
            Unavailable::Disk(error.to_string()).into()
        } else {
            Code::Internal.because(error)
        }
    }
}

fn is_disk_full(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge)
}

impl From<AuditError> for ApiError {
    fn from(error: AuditError) -> Self {
        match error {
            AuditError::Counts(error) => error.into(),
            AuditError::Service(error) => error.into(),
            AuditError::Forgotten { .. } => Code::Gone.because(error),
            AuditError::TooMany(_) | AuditError::WindowTooLarge => Code::TooManyClicks.because(error),
            AuditError::Archive(_) => Code::ArchiveFailing.because(error),

            AuditError::File(error) => std::io::Error::from(error).into(),
            AuditError::Io(error) => error.into(),
        }
    }
}

impl From<BillingError> for ApiError {
    fn from(error: BillingError) -> Self {
        AuditError::from(error).into()
    }
}

impl From<MixedCurrency> for ApiError {
    fn from(error: MixedCurrency) -> Self {
        Code::MixedCurrency.because(error)
    }
}

impl From<InvoicingError> for ApiError {
    fn from(error: InvoicingError) -> Self {
        match error {
            InvoicingError::Unknown(..) => Code::BadParameter.because(error),
            InvoicingError::NotSettled { .. } | InvoicingError::NotScored(_) => {
                Code::NotSettled.because(error)
            }
            InvoicingError::Invoice(InvoiceError::Overlap(..)) => Code::Conflict.because(error),
            InvoicingError::Invoice(InvoiceError::Currencies(_)) => Code::MixedCurrency.because(error),
            InvoicingError::Invoice(InvoiceError::Audit(error)) => error.into(),
        }
    }
}

impl From<CloseError> for ApiError {
    fn from(error: CloseError) -> Self {
        match error {
            CloseError::NotBegun(_) | CloseError::NotSettled { .. } | CloseError::NotScored(_) => {
                Code::NotSettled.because(error)
            }
            CloseError::BehindHorizon => Code::Gone.because(error),
            CloseError::Drift => Code::Drift.because(error),
            CloseError::Audit(error) => error.into(),
        }
    }
}
