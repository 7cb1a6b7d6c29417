//! A `kubegate serve` process.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, ExitStatus};

use serde_json::{Value, json};

use super::endpoint::Endpoint;
use super::process::Process;
use super::{Lab, PATIENCE, User, chart, eventually, free_port, with};

/// Which enforcement paths a test's proxies start with.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Paths {
    All,
    Firewalled,
    Proxy,
}

/// The command line, before it is run.
pub(crate) struct Serve<'a> {
    lab: &'a Lab<'a>,
    ports: [u16; 2],
    settings: BTreeMap<&'static str, String>,
    flags: Vec<String>,
    paths: Paths,
    /// Whether it runs as the chart's service account.
    is_installed: bool,
    server_port: u16,
    pub(crate) command: Command,
}

impl<'a> Serve<'a> {
    pub(super) fn new(lab: &'a Lab<'a>) -> Self {
        let ports = [free_port(), free_port()];
        let serving = lab.plane.authority.serving();
        let write =
            |name: &str, content: String| lab.files.write(&format!("{}/{name}", ports[0]), content);
        let settings = [
            ("--listen", format!("127.0.0.1:{}", ports[0])),
            ("--admin-listen", format!("127.0.0.1:{}", ports[1])),
            ("--tls-cert", write("tls.crt", serving.certificate)),
            ("--tls-key", write("tls.key", serving.key)),
            ("--tls-ca", write("ca.crt", lab.plane.authority.pem())),
        ];
        let mut command = Command::new(env!("CARGO_BIN_EXE_kubegate"));
        command.env_clear();
        Self {
            lab,
            ports,
            settings: settings.into(),
            flags: Vec::new(),
            paths: lab.paths,
            is_installed: true,
            server_port: lab.server.port,
            command,
        }
    }

    /// Not from the chart: only the proxy, as an administrator, and accepting client certificates.
    pub(crate) fn by_hand(mut self) -> Self {
        let lab = self.lab;
        let file = format!("{}/client-ca.crt", self.ports[0]);
        self.paths = Paths::Proxy;
        self.set(
            "--client-ca",
            &lab.files.write(&file, lab.plane.authority.pem()),
        )
        .kubeconfig(&lab.server.kubeconfig(&lab.plane.kubegate))
    }

    /// Gives a flag that takes one value, in place of any default.
    pub(crate) fn set(mut self, flag: &'static str, value: &str) -> Self {
        self.settings.insert(flag, self.lab.server.fill(value));
        self
    }

    /// Listens where an earlier proxy of this test did.
    pub(crate) fn port(mut self, port: u16) -> Self {
        self.ports[0] = port;
        self.set("--listen", &format!("127.0.0.1:{port}"))
    }

    pub(crate) fn unset(mut self, flags: &[&str]) -> Self {
        self.settings.retain(|flag, _| !flags.contains(flag));
        self
    }

    pub(crate) fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    /// Runs it as a Pod would: with no kubeconfig, and a service account's token under /var/run,
    /// in a mount namespace of its own. Where users may not make one, it gets a kubeconfig.
    pub(crate) fn in_pod(mut self, account: &User) -> Self {
        const SCRIPT: &str = r#"mount -n -t tmpfs pod /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
            ln -s "$0" /var/run/secrets/kubernetes.io/serviceaccount && exec "$@""#;
        let (lab, folder) = (self.lab, format!("{}/account", self.ports[0]));
        let pod = |program: &str| {
            let mut command = Command::new("unshare");
            command
                .env_clear()
                .env("PATH", std::env::var_os("PATH").unwrap());
            command.args([
                "--map-root-user",
                "--mount",
                "--propagation=private",
                "sh",
                "-c",
                SCRIPT,
            ]);
            command.args([&lab.files.path(&folder), program]);
            command
        };
        if !pod("true")
            .output()
            .is_ok_and(|ended| ended.status.success())
        {
            eprintln!(
                "no mount namespace can be made here, so the in-cluster credentials go untested"
            );
            return self.kubeconfig(&lab.server.kubeconfig(account));
        }
        lab.files
            .write(&format!("{folder}/token"), account.token.as_ref().unwrap());
        lab.files
            .write(&format!("{folder}/ca.crt"), lab.plane.authority.pem());
        lab.files.write(&format!("{folder}/namespace"), "kubegate");
        self.command = pod(env!("CARGO_BIN_EXE_kubegate"));
        self.is_installed = false;
        self.unset(&["--kubeconfig"])
            .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .env("KUBERNETES_SERVICE_PORT", &lab.server.port.to_string())
    }

    pub(crate) fn flag(mut self, flag: &str) -> Self {
        self.flags.push(flag.to_owned());
        self
    }

    pub(crate) fn webhook(self) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        self.set("--webhook-listen", &address)
            .set("--webhook-url", &format!("https://{address}"))
    }

    pub(crate) fn rules(self, rules: &str) -> Self {
        let policy = self.lab.policy(rules);
        self.policy(&policy)
    }

    pub(crate) fn policy(self, policy: &Value) -> Self {
        let file = self.lab.files.write(
            &format!("{}/policy.json", self.ports[0]),
            policy.to_string(),
        );
        self.set("--policies", &file)
    }

    /// Runs it with these credentials, and with none of the chart's flags.
    pub(crate) fn kubeconfig(mut self, kubeconfig: &Value) -> Self {
        let file = format!("{}/kubeconfig", self.ports[0]);
        let file = self.lab.files.write(&file, kubeconfig.to_string());
        self.is_installed = false;
        self.set("--kubeconfig", &file)
    }

    /// Has it reach the API server at another port, such as a relay's.
    pub(crate) fn through(mut self, port: u16) -> Self {
        self.server_port = port;
        self
    }

    /// Starts it and waits until it is ready, and until the chart's paths are in force.
    #[track_caller]
    pub(crate) fn start(self) -> Proxy {
        let (lab, paths) = (self.lab, self.paths);
        let registers = self.is_installed
            && paths != Paths::Proxy
            && lab.values["observe"] != true
            && !self.flags.iter().any(|flag| flag == "--observe");
        let proxy = self.start_until("/readyz");
        if registers {
            proxy.await_registration(lab, paths);
        }
        proxy
    }

    /// Starts it and waits only until it is alive.
    #[track_caller]
    pub(crate) fn start_unready(self) -> Proxy {
        self.start_until("/healthz")
    }

    /// Asserts that it refuses to start, and gives what it printed.
    #[track_caller]
    pub(crate) fn refusal(self) -> String {
        let mut proxy = self.spawn();
        let status = proxy.exit_status();
        assert!(matches!(status.code(), Some(1 | 2)), "{status}");
        proxy.log()
    }

    #[track_caller]
    fn start_until(self, probe: &str) -> Proxy {
        let mut proxy = self.spawn();
        let (port, admin_port) = (proxy.port, proxy.admin_port);
        proxy.process.await_start(|| {
            admin(admin_port, probe) == Some(200) && TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        proxy
    }

    /// Adds the chart's credentials and flags, where the test has not set its own.
    fn install(mut self, home: &str) -> Self {
        let (lab, paths) = (self.lab, self.paths);
        let names_clients = self.settings.contains_key("--client-ca");
        let values = match names_clients {
            true => with(lab.values.clone(), json!({"clientCertificates": true})),
            false => lab.values.clone(),
        };
        let release = chart::install(lab, home, &values);
        for flag in release.flags {
            let is_wanted = match flag.as_str() {
                "--client-ca-from-cluster" => !names_clients,
                _ => paths != Paths::Proxy,
            };
            if is_wanted && !self.flags.contains(&flag) {
                self.flags.push(flag);
            }
        }
        if paths != Paths::Proxy && !self.settings.contains_key("--webhook-listen") {
            self = self.webhook();
        }
        if paths == Paths::Firewalled {
            self = self.set(
                "--webhook-url",
                &format!("https://127.0.0.1:{}", free_port()),
            );
        }
        let server = lab.server.at(self.server_port);
        self.kubeconfig(&server.kubeconfig(&release.account))
    }

    fn spawn(mut self) -> Proxy {
        // An earlier test's Lease would hold this one's leader back.
        if self.lab.turn.is_some() && !self.settings.contains_key("--namespace") {
            let own = format!("own-{}", self.ports[0]);
            self.lab.direct.create(&super::namespace(&own)).ok();
            self.settings.insert("--namespace", own);
        }
        let home = self.settings.get("--namespace").cloned();
        let home = home.unwrap_or_else(|| "kubegate".to_owned());
        if self.is_installed {
            self = self.install(&home);
        }
        let mut command = self.command;
        command.arg("serve").args(&self.flags);
        for (flag, value) in &self.settings {
            command.args([flag, value.as_str()]);
        }
        Proxy {
            process: Process::spawn(
                &mut command,
                &self
                    .lab
                    .files
                    .path(&format!("{}/kubegate.log", self.ports[0])),
            ),
            endpoint: Endpoint {
                is_proxy: true,
                ..self.lab.server.at(self.ports[0])
            },
            home,
            admin_port: self.ports[1],
        }
    }
}

/// Dereferences to its endpoint, for `client`, `kubectl` and the rest.
pub(crate) struct Proxy {
    pub(crate) process: Process,
    endpoint: Endpoint,
    /// Its own namespace.
    pub(crate) home: String,
    admin_port: u16,
}

impl Proxy {
    /// Until then, who judges a write would depend on timing.
    #[track_caller]
    fn await_registration(&self, lab: &Lab<'_>, paths: Paths) {
        if paths == Paths::Firewalled {
            self.logged(&["cannot reach the webhook"]);
        } else {
            self.logged(&["the API server reaches the webhook"]);
            let name = format!("kubegate-{}", self.home).replace("kubegate-kubegate", "kubegate");
            let registrations =
                "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
            let host = |suffix: &str| {
                let stored = lab.direct.get(&format!("{registrations}/{name}{suffix}"));
                let url = stored.body["webhooks"][0]["clientConfig"]["url"].as_str()?;
                url.split('/').nth(2).map(str::to_owned)
            };
            // After a restart at another address, it follows the canary there.
            eventually("the webhook is registered", || {
                lab.direct.exists(&format!("{registrations}/{name}")) && host("") == host("-canary")
            });
        }
        lab.plane.await_admission();
    }

    /// The user that the chart has it run as.
    pub(crate) fn account(&self) -> String {
        format!("system:serviceaccount:{}:kubegate", self.home)
    }

    pub(crate) fn log(&self) -> String {
        self.process.log()
    }

    /// Waits for a log line that holds all of `parts`.
    #[track_caller]
    pub(crate) fn logged(&self, parts: &[&str]) -> String {
        let find = || {
            self.log()
                .lines()
                .find(|line| parts.iter().all(|part| line.contains(part)))
                .map(str::to_owned)
        };
        eventually(&format!("a line with {parts:?} is logged"), || {
            find().is_some()
        });
        find().unwrap()
    }

    /// The status code of a path on the admin port.
    pub(crate) fn admin(&self, path: &str) -> Option<u16> {
        admin(self.admin_port, path)
    }

    pub(crate) fn metrics(&self) -> String {
        admin_reply(self.admin_port, "/metrics").unwrap()
    }

    /// The sum of the series that start with `prefix`.
    pub(crate) fn count(&self, prefix: &str) -> usize {
        let page = self.metrics();
        let series = page.lines().filter(|line| line.starts_with(prefix));
        series
            .map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
            .sum()
    }

    pub(crate) fn terminate(&self) {
        self.process.terminate();
    }

    #[track_caller]
    pub(crate) fn exit_status(&mut self) -> ExitStatus {
        eventually("kubegate exits", || self.process.exited().is_some());
        self.process.exited().unwrap()
    }
}

impl std::ops::Deref for Proxy {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The end of kubegate's log:\n{}", self.process.log_tail());
        }
    }
}

fn admin(port: u16, path: &str) -> Option<u16> {
    admin_reply(port, path)?.split(' ').nth(1)?.parse().ok()
}

fn admin_reply(port: u16, path: &str) -> Option<String> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
    stream.set_read_timeout(Some(PATIENCE)).ok()?;
    stream
        .write_all(
            format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
                .as_bytes(),
        )
        .ok()?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).ok()?;
    Some(reply)
}
