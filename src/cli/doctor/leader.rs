//! Whether some replica can lead.

use super::{Findings, Health};
use crate::cluster::heartbeat::Instance;

/// Says nothing while every replica stands for the Lease.
pub(super) fn check(instances: &[Instance], findings: &mut Findings) {
    let enforcers = Vec::from_iter(instances.iter().filter(|it| it.is_ready && !it.observes));
    let has_candidate = enforcers.iter().any(|it| it.cannot_lead.is_none());
    for instance in &enforcers {
        let who = format!("kubegate on {}", instance.host);
        if let Some(reason) = &instance.cannot_lead {
            let message = format!("{who} does not lead: {reason}");
            match has_candidate {
                true => findings.add("leader", Health::Warning, message),
                false => findings.add(
                    "leader",
                    Health::Broken,
                    format!("{message}. With no leader, policy status, the webhook, the backstop and scans are not kept up"),
                ),
            }
        }
        let has_rival =
            (enforcers.iter()).any(|it| it.key() != instance.key() && it.cannot_lead.is_none());
        if instance.is_alone && has_rival {
            let message = format!("{who} leads with --leader-elect=false, but is not alone");
            findings.add("leader", Health::Broken, message);
        }
    }
}
