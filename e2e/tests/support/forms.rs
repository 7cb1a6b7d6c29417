//! Every way to write a ConfigMap's color over HTTP.

use serde_json::json;

use super::{APPLY, CONFIG_MAPS, Client, JSON, MERGE, Reply, STRATEGIC, config_map};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const YAML: &str = "application/yaml";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Form {
    PostJson,
    PostUntyped,
    PostYaml,
    PostProtobuf,
    PutJson,
    PutYaml,
    PutProtobuf,
    JsonPatch,
    MergePatch,
    StrategicPatch,
    Apply,
}

impl Form {
    pub(crate) const CREATES: [Self; 5] = [
        Self::PostJson,
        Self::PostUntyped,
        Self::PostYaml,
        Self::PostProtobuf,
        Self::Apply,
    ];
    pub(crate) const UPDATES: [Self; 7] = [
        Self::PutJson,
        Self::PutYaml,
        Self::PutProtobuf,
        Self::JsonPatch,
        Self::MergePatch,
        Self::StrategicPatch,
        Self::Apply,
    ];

    /// A name for an object that this form writes.
    pub(crate) fn name(self, prefix: &str) -> String {
        format!("{prefix}-{self:?}").to_lowercase()
    }

    pub(crate) fn write(self, client: &Client, name: &str, color: &str) -> Reply {
        let item = format!("{CONFIG_MAPS}/{name}");
        let json = config_map(name, color).to_string();
        let yaml = format!(
            "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n  color: {color}\n"
        );
        let partial = json!({"data": {"color": color}}).to_string();
        let operations =
            json!([{"op": "replace", "path": "/data/color", "value": color}]).to_string();
        match self {
            Self::PostJson => client.send("POST", CONFIG_MAPS, JSON, json),
            Self::PostUntyped => client.send("POST", CONFIG_MAPS, "", json),
            Self::PostYaml => client.send("POST", CONFIG_MAPS, YAML, yaml),
            Self::PostProtobuf => client.send("POST", CONFIG_MAPS, PROTOBUF, protobuf(name, color)),
            Self::PutJson => client.send("PUT", &item, JSON, json),
            Self::PutYaml => client.send("PUT", &item, YAML, yaml),
            Self::PutProtobuf => client.send("PUT", &item, PROTOBUF, protobuf(name, color)),
            Self::JsonPatch => {
                client.send("PATCH", &item, "application/json-patch+json", operations)
            }
            Self::MergePatch => client.send("PATCH", &item, MERGE, partial),
            Self::StrategicPatch => client.send("PATCH", &item, STRATEGIC, partial),
            Self::Apply => client.send(
                "PATCH",
                &format!("{item}?fieldManager=test&force=true"),
                APPLY,
                yaml,
            ),
        }
    }
}

/// A ConfigMap in Kubernetes' envelope. Each message here has just its fields 1 and 2.
fn protobuf(name: &str, color: &str) -> Vec<u8> {
    let field = |number: u8, content: &[u8]| {
        let one_byte_length = i8::try_from(content.len()).unwrap().cast_unsigned();
        [&[number << 3 | 2, one_byte_length], content].concat()
    };
    let pair = |first: &[u8], second: &[u8]| [field(1, first), field(2, second)].concat();
    let object = pair(
        &field(1, name.as_bytes()),
        &pair(b"color", color.as_bytes()),
    );
    [b"k8s\0".to_vec(), pair(&pair(b"v1", b"ConfigMap"), &object)].concat()
}
