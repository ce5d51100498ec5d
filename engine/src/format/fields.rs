//! A macro for converting an in-memory struct to and from its stored form.

/// Implements `From` in both directions between an in-memory struct and a stored one that have the same fields.
macro_rules! same_fields {
    ($live:ty, $stored:ty { $($field:ident),+ }) => {
        impl From<&$live> for $stored {
            fn from(live: &$live) -> Self {
                Self { $($field: Clone::clone(&live.$field)),+ }
            }
        }

        impl From<$stored> for $live {
            fn from(stored: $stored) -> Self {
                Self { $($field: stored.$field),+ }
            }
        }
    };
}

pub(crate) use same_fields;
