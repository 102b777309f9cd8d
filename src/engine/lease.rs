//! One run at a time among the control planes of a cluster.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::api::{Api, WriteMode, Written};
use crate::error::{Error, Result};
use crate::model::ObjectRef;
use crate::model::json::JsonExt;
use crate::report;

const DURATION: SignedDuration = SignedDuration::from_secs(60);
const RENEWAL: Duration = Duration::from_secs(10);

pub fn object() -> ObjectRef {
    ObjectRef::lease("kubewinch")
}

/// Who asks for the Lease.
#[derive(Clone, Debug)]
pub struct Claim {
    /// Names a host. A lock on that host has shown that no earlier run of this name is alive.
    pub holder: String,
    /// A coordinator holds the Lease under this name, and renews and releases it.
    pub inherited: bool,
}

impl Claim {
    pub fn of_this_host(role: &str) -> Self {
        let id = crate::host::system::machine_id();
        let holder =
            format!("{role} {} ({})", crate::host::system::host_name(), id.get(..8).unwrap_or("no machine id"));
        Self { holder, inherited: false }
    }

    /// An expired Lease may belong to a run that is alive behind a broken control plane.
    pub fn check(&self, lease: Option<&Value>, now: Timestamp, control_plane_is_healthy: bool) -> Result<()> {
        let Some(lease) = lease else { return Ok(()) };
        let holder = lease.text("/spec/holderIdentity");
        let renewed: Timestamp = lease.text("/spec/renewTime").parse().unwrap_or_default();
        let age = now.duration_since(renewed);
        if holder.is_empty() || holder == self.holder || (age > DURATION && control_plane_is_healthy) {
            return Ok(());
        }
        let cause = format!("{} is held by {holder}, last renewed {} s ago", object(), age.as_secs().max(0));
        Err(Error::refused(cause).hint(if age > DURATION {
            "that run has stopped and the control plane is not healthy: finish it or roll it back on that host"
                .to_owned()
        } else {
            format!(
                "wait for that run to end; if it has died, the Lease expires {} s after its renewal",
                DURATION.as_secs()
            )
        }))
    }

    pub async fn take(&self, api: &Api, control_plane_is_healthy: bool) -> Result<()> {
        for _ in 0..3 {
            let lease = api.get(&object()).await?;
            self.check(lease.as_ref(), Timestamp::now(), control_plane_is_healthy)?;
            let ObjectRef { api_version, kind, namespace, name } = object();
            let mut wanted = json!({"spec": {
                "holderIdentity": self.holder,
                "leaseDurationSeconds": DURATION.as_secs(),
                "renewTime": format!("{:.6}", Timestamp::now()),
            }});
            let written = match &lease {
                Some(lease) => api.patch(lease, &wanted, WriteMode::Store).await?,
                None => {
                    wanted.fill_from(&json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": namespace}}));
                    api.create(&wanted, WriteMode::Store).await?
                }
            };
            if written != Written::Stale {
                return Ok(());
            }
        }
        Err(Error::refused(format!("another run is contending for {}", object())).hint("wait for it to end"))
    }

    /// Renews the Lease while the work lasts, then gives it up. A failed renewal never stops the work.
    pub async fn hold<T>(&self, api: &Api, work: impl Future<Output = T>) -> T {
        if self.inherited {
            return work.await;
        }
        let api = api.with_retry_timeout(Duration::from_secs(1));
        let renew = async {
            loop {
                tokio::time::sleep(RENEWAL).await;
                if let Err(error) = self.take(&api, false).await {
                    report::detail(format!("the Lease was not renewed: {error}"));
                }
            }
        };
        let outcome = tokio::select! { outcome = work => outcome, never = renew => never };
        if let Ok(Some(lease)) = api.get(&object()).await
            && lease["spec"]["holderIdentity"] == self.holder
        {
            let _ = api.delete(&lease).await;
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::fake::FakeServer;

    fn claim(holder: &str) -> Claim {
        Claim { holder: holder.into(), inherited: false }
    }

    #[tokio::test]
    async fn only_its_holder_takes_a_live_lease() {
        let server = FakeServer::default();
        let api = server.api();
        claim("node cp1").take(&api, true).await.unwrap();
        assert!(claim("node cp2").take(&api, true).await.unwrap_err().cause.contains("held by node cp1"));
        claim("node cp1").take(&api, false).await.unwrap();
        claim("node cp1").hold(&api, async {}).await;
        assert_eq!(server.object(&object()), None);
    }

    #[test]
    fn an_expired_lease_is_taken_only_from_a_healthy_control_plane() {
        let lease = json!({"spec": {"holderIdentity": "node cp1", "renewTime": "2026-01-01T00:00:00.000000Z"}});
        let check = |healthy| claim("node cp2").check(Some(&lease), "2026-01-01T00:01:01Z".parse().unwrap(), healthy);
        assert!(check(true).is_ok() && check(false).is_err());
    }
}
