//! Version 4 of the dataflow's stored values, which adds the extra validity rules.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model as live;

/// The extra validity rules.
#[derive(Serialize, Deserialize)]
pub struct ExtraRules {
    prefetch: bool,
    /// The first and the last address of each range, as IPv6.
    data_centers: Vec<(u128, u128)>,
    impressions: bool,
}

/// Each change of the extra rules, preceded by the minute that it applies from.
#[derive(Default, Serialize, Deserialize)]
pub struct ExtraSchedule(Vec<(u32, ExtraRules)>);

impl From<&live::ExtraRules> for ExtraRules {
    fn from(&live::ExtraRules { prefetch, ref data_centers, impressions }: &live::ExtraRules) -> Self {
        Self { prefetch, data_centers: data_centers.ranges().to_vec(), impressions }
    }
}

impl From<ExtraRules> for live::ExtraRules {
    fn from(ExtraRules { prefetch, data_centers, impressions }: ExtraRules) -> Self {
        Self { prefetch, data_centers: live::Networks::new(data_centers), impressions }
    }
}

impl From<&live::PolicyState> for ExtraSchedule {
    fn from(state: &live::PolicyState) -> Self {
        Self(
            state.policy.schedule.extra_changes().iter().map(|(from, rules)| (*from, rules.into())).collect(),
        )
    }
}

impl ExtraSchedule {
    /// Returns `state` with these rules.
    pub fn add_to(self, mut state: live::PolicyState) -> live::PolicyState {
        let schedule = &mut Arc::make_mut(&mut state.policy).schedule;
        self.0.into_iter().for_each(|(from, rules)| schedule.set_extra(from, rules.into()));
        state
    }
}
