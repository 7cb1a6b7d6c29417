//! The `generate` entries of a GeneratingPolicy.

use super::Program;
use super::needs::{Needs, literal};
use super::template::{CelTemplate, TemplateReader};
use crate::expr::cel::{Expression, Type};
use crate::policy::background::Background;
use crate::policy::reader::{Node, PolicyReader};

pub(crate) struct CelGeneration {
    pub(crate) program: Program,
    pub(crate) entries: Vec<CelEntry>,
    pub(crate) annotations: Vec<(String, Expression)>,
}

pub(crate) enum CelEntry {
    Expression(Expression),
    Template(CelTemplate),
}

impl PolicyReader {
    pub(super) fn generating_policy(&mut self, spec: &Node) -> CelGeneration {
        let mut program = self.kyverno_program();
        self.cel_conditions(&mut program, spec, "matchConditions");
        program.environment.allow_generator();
        self.cel_variables(&mut program, spec);
        if spec.filled("generate").is_none() {
            let message = "nothing is generated; add `generate`";
            self.warn(&spec.path_to("generate"), message);
        }
        let mut templates = TemplateReader::new(&program);
        let entries = self.each(spec, "generate", |reader, item| {
            reader.fields(item, &["expression", "template"]);
            match (item.filled("expression"), item.filled("template")) {
                (Some(_), None) => {
                    (reader.cel(&program, item, "expression", Type::Bool)).map(CelEntry::Expression)
                }
                (None, Some(template)) => templates.read(reader, &template).map(CelEntry::Template),
                _ => reader.missing(
                    item,
                    "exactly one of `expression` and `template` must be set",
                ),
            }
        });
        CelGeneration {
            entries,
            annotations: self.annotations(&program, spec),
            program,
        }
    }

    pub(super) fn generation_needs(
        &self,
        spec: &Node,
        generation: &CelGeneration,
        synchronize: bool,
    ) -> Background {
        let verbs: &[&str] = match synchronize {
            true => &["get", "create", "update", "delete"],
            false => &["get", "create"],
        };
        let mut needs = Needs::new(&generation.program, self.key.namespace.as_deref());
        needs.of_named(spec, "matchConditions", &generation.program.conditions);
        needs.of_named(spec, "auditAnnotations", &generation.annotations);
        for (index, entry) in generation.entries.iter().enumerate() {
            needs.field = spec.path_to(&format!("generate[{index}]"));
            let expressions = match entry {
                CelEntry::Expression(expression) => vec![expression],
                CelEntry::Template(template) => template.expressions(),
            };
            for call in expressions
                .into_iter()
                .flat_map(|it| needs.of(it))
                .collect::<Vec<_>>()
            {
                if let ("generator.Apply", Some(objects)) = (call.name, call.arguments.last()) {
                    let namespace = call.arguments.first().and_then(literal);
                    needs.of_objects(objects, namespace, verbs);
                }
            }
            if let CelEntry::Template(CelTemplate::List(documents)) = entry {
                for document in documents {
                    let namespace =
                        (document.field("metadata")).and_then(|it| it.literal("namespace"));
                    let kind = document.literal("apiVersion").zip(document.literal("kind"));
                    needs.access(kind, "", namespace, verbs);
                }
            }
        }
        needs.found
    }
}
