//! The context of a Pod's service account.

use serde_json::json;

use super::Context;

const MOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

impl Context {
    /// `None` outside a Pod.
    pub(crate) fn in_cluster() -> Option<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let port = variable("KUBERNETES_SERVICE_PORT")?;
        Some(Self::of_service_account(&host, &port))
    }

    fn of_service_account(host: &str, port: &str) -> Self {
        let server = match host.contains(':') {
            true => format!("https://[{host}]:{port}"),
            false => format!("https://{host}:{port}"),
        };
        Self {
            name: "in-cluster".to_owned(),
            namespace: "default".to_owned(),
            cluster: json!({"server": server, "certificate-authority": format!("{MOUNT}/ca.crt")}),
            user: json!({"tokenFile": format!("{MOUNT}/token")}),
            user_entry: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_follows_its_token_and_authority_on_either_address_family() {
        for (host, expected) in [
            ("192.0.2.1", "https://192.0.2.1:6443/"),
            ("2001:db8::1", "https://[2001:db8::1]:6443/"),
        ] {
            let context = Context::of_service_account(host, "6443");
            assert_eq!(context.server_url().unwrap().as_str(), expected);
            let names = context
                .files()
                .map(|file| file.strip_prefix(MOUNT).unwrap());
            assert!(names.eq(["ca.crt", "token"]));
        }
    }
}
