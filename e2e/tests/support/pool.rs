//! Control planes that tests take turns on, as a start costs seconds of CPU.
//!
//! A test has its plane to itself: the chart's webhook and backstop judge every writer there.

use std::sync::Mutex;

use super::plane::POLICY_COLLECTIONS;
use super::{Client, Plane, eventually};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";

static IDLE: Mutex<Vec<&'static Plane>> = Mutex::new(Vec::new());

/// Gives the plane back when it is dropped.
pub(super) struct Turn(pub(super) &'static Plane);

impl Turn {
    /// A plane that has our CRDs, and no policy or registration.
    pub(super) fn take() -> Self {
        let idle = IDLE.lock().unwrap().pop();
        if let Some(plane) = idle {
            clear(plane);
            return Self(plane);
        }
        // A low limit lets a test outnumber it with watches.
        let plane = Plane::start(&["--http2-max-streams-per-connection=30"]);
        plane.install_crds();
        Self(Box::leak(Box::new(plane)))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        IDLE.lock().unwrap().push(self.0);
    }
}

fn clear(plane: &Plane) {
    let admin = plane.server.client(&plane.admin);
    let mut had_any = false;
    for resource in [
        "validatingadmissionpolicybindings",
        "validatingadmissionpolicies",
        "mutatingwebhookconfigurations",
        "validatingwebhookconfigurations",
    ] {
        had_any |= delete_all(&admin, ADMISSION, resource);
    }
    if had_any {
        plane.await_admission();
    }
    for collection in POLICY_COLLECTIONS {
        let (group_version, resource) = collection.rsplit_once('/').unwrap();
        delete_all(&admin, &format!("/apis/{group_version}"), resource);
    }
}

/// Whether there was anything to delete.
fn delete_all(admin: &Client, root: &str, resource: &str) -> bool {
    let list = admin.get(&format!("{root}/{resource}")).ok();
    let items = list["items"].as_array().unwrap();
    for metadata in items.iter().map(|item| &item["metadata"]) {
        let scope = (metadata["namespace"].as_str())
            .map(|namespace| format!("/namespaces/{namespace}"))
            .unwrap_or_default();
        let name = metadata["name"].as_str().unwrap();
        // A native policy that has just been deleted may still deny this.
        eventually("an earlier test's object is deleted", || {
            let reply = admin.delete(&format!("{root}{scope}/{resource}/{name}"));
            [200, 404].contains(&reply.code)
        });
    }
    !items.is_empty()
}
