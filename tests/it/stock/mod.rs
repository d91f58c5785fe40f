//! User data with parts of the user's own, and machines that start from a stock image.

mod bootstrap;
mod full;
mod parts;
mod workers;

pub use workers::publish;

use serde_json::Value;

use crate::support::{Project, run, test_dir};

/// What cloud-init's own code makes of `user_data`: the merged `config`, and the `scripts` by name.
pub fn as_cloud_init_reads(project: &Project, user_data: &[u8]) -> Value {
    const SCRIPT: &str = "
import json, os, sys, yaml
from cloudinit import handlers, helpers, user_data
from cloudinit.handlers.cloud_config import CloudConfigPartHandler
paths = helpers.Paths({'cloud_dir': os.getcwd()})
paths.get_ipath = lambda name=None: os.path.abspath('merged')
merger, scripts = CloudConfigPartHandler(paths), {}
def take(_, name, text, headers):
    kind = headers['Content-Type']
    if kind == 'text/cloud-config':
        merger.handle_part(None, kind, name, text, None, headers)
    else:
        scripts[name] = text
handlers.walk(user_data.UserDataProcessor(paths).process(open('user-data', 'rb').read()), take, None)
print(json.dumps({'config': merger.cloud_buf, 'scripts': scripts}, default=repr))
";
    project.write("user-data", user_data);
    let usr = test_dir().join("tools/usr");
    let libraries = usr.join("lib/x86_64-linux-gnu");
    let mut python = project.command(libraries.join("ld-linux-x86-64.so.2"));
    python.env("PYTHONHOME", &usr).arg("--library-path");
    python.args([libraries, usr.join("bin/python3")]);
    run(python.args(["-c", SCRIPT])).ok().json()
}

fn assert_ignition_accepts(project: &Project, config: &[u8]) {
    project.write("config.ign", config);
    let verdict = run(project.command("ignition-validate").arg("config.ign")).ok();
    assert_eq!(verdict.text() + &verdict.stderr, "");
}
