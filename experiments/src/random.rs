//! The seeded generator behind everything random, so that a seed always gives the same data.

pub(crate) type Random = rand::rngs::Xoshiro256PlusPlus;
