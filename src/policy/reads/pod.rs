//! What the variable `images` and the Pod Security Standards read.

use super::KindFamily;
use super::tracer::Flow;
use super::variables::Analysis;
use crate::k8s::pod_controllers::{CONTAINER_LISTS, POD_TEMPLATE_PATH};
use crate::policy::ImageExtractor;
use crate::policy::pod_security::{Level, PodSecurity};

const HANDLERS: [&[&str]; 5] = [
    &["livenessProbe"],
    &["readinessProbe"],
    &["startupProbe"],
    &["lifecycle", "postStart"],
    &["lifecycle", "preStop"],
];

impl Analysis<'_> {
    /// The engine finds the Pod by the name of the kind, which a custom resource may share.
    pub(super) fn pod(&mut self) -> Flow {
        let (tracer, object) = (&mut self.tracer, Flow::object());
        if let Some(path) = tracer.family.pod_path() {
            return tracer.path(&object, path);
        }
        let of_rule = tracer.path(&object, &self.rule.pod_template);
        let paths = [KindFamily::Pod, KindFamily::Controller, KindFamily::CronJob]
            .map(KindFamily::pod_path);
        let paths = paths.into_iter().flatten().chain([POD_TEMPLATE_PATH]);
        of_rule.or(paths.map(|path| tracer.path(&object, path)).collect())
    }

    /// Accounts for their names and images.
    fn containers(&mut self, pod: &Flow) -> Flow {
        let lists = CONTAINER_LISTS.map(|list| self.tracer.path(pod, &["spec", list]));
        let containers = self.tracer.items(&lists.into_iter().collect());
        self.tracer.field(&containers, "name");
        self.tracer.field(&containers, "image");
        containers
    }

    pub(super) fn images(&mut self) {
        let pod = self.pod();
        self.containers(&pod);
        for extractor in &self.rule.image_extractors {
            let ImageExtractor {
                kind: _,
                group: _,
                path,
                image_field,
                key_field,
                query,
            } = extractor;
            let step = |holder, step: &String| match step.as_str() {
                "*" => self.tracer.members(&holder),
                name => self.tracer.field(&holder, name),
            };
            let holder = path.iter().fold(Flow::object(), step);
            let image = self.tracer.field(&holder, image_field);
            if let Some(key) = key_field {
                self.tracer.field(&holder, key);
            }
            if let Some(query) = query {
                self.query(query, Some(&image));
            }
        }
    }

    pub(super) fn pod_security(&mut self, standard: &PodSecurity) {
        let PodSecurity {
            level,
            version: _,
            exclude: _,
        } = standard;
        let pod = self.pod();
        let spec = self.tracer.field(&pod, "spec");
        if *level == Level::Privileged {
            return;
        }
        let containers = self.containers(&pod);
        let tracer = &mut self.tracer;
        let volumes = tracer.field(&spec, "volumes");
        let volume = tracer.items(&volumes);
        if *level == Level::Restricted {
            tracer.members(&volume);
        }
        let ports = tracer.field(&containers, "ports");
        let port = tracer.items(&ports);
        let handlers = HANDLERS.map(|path| tracer.path(&containers, path));
        let handler = handlers.into_iter().collect();
        let judged: [(&Flow, &[&str]); 11] = [
            (&pod, &["metadata", "annotations"]),
            (&spec, &["os", "name"]),
            (&spec, &["hostNetwork"]),
            (&spec, &["hostPID"]),
            (&spec, &["hostIPC"]),
            (&spec, &["securityContext"]),
            (&containers, &["securityContext"]),
            (&volume, &["hostPath", "path"]),
            (&port, &["hostPort"]),
            (&handler, &["httpGet", "host"]),
            (&handler, &["tcpSocket", "host"]),
        ];
        for (holder, path) in judged {
            let value = tracer.path(holder, path);
            tracer.whole(&value);
        }
    }
}
