//! Several parts as one cloud-init user data.
//!
//! cloud-init merges each cloud-config into those before it, by the rule in the part's own header.
//! kbuild's comes last, so no part can replace its lists, whatever rule that part asks for.

use kbuild_store::Digest;

use super::hidden::in_base64;
use crate::cluster::UserPart;

const SCRIPT: &str = "text/x-shellscript";
const APPEND: &str = "dict(no_replace,recurse_list)+list(append)+str()";
/// Of two entries for one user, cloud-init believes the first.
const PREPEND: &str = "dict(no_replace,recurse_list)+list(prepend)+str()";

/// `script` runs after all others.
pub(super) fn of(parts: &[UserPart], config: &str, script: Option<&str>) -> String {
    // No text holds its own hash. kbuild's own have no line that starts as a boundary does.
    let texts = String::from_iter(parts.iter().map(|part| part.text.as_str()));
    let boundary = format!("kbuild-{:.32}", Digest::of(texts.as_bytes()).to_string());
    let mut whole =
        format!("Content-Type: multipart/mixed; boundary=\"{boundary}\"\nMIME-Version: 1.0\n");
    // Scripts run in the order of their names.
    let mut add = |name: &str, media_type: &str, merge: &str, text: &str| {
        whole += &format!(
            "\n--{boundary}\nContent-Type: {media_type}\n\
             Content-Disposition: attachment; filename=\"{name}\"\n"
        );
        if media_type != SCRIPT {
            whole += &format!("Merge-Type: {merge}\n");
        }
        // cloud-init garbles any other text that is not encoded.
        whole += &match text.is_ascii() {
            true => format!("\n{text}"),
            false => format!(
                "Content-Transfer-Encoding: base64\n\n{}",
                in_base64(text.as_bytes())
            ),
        };
    };
    for (part, number) in parts.iter().zip(1..) {
        let name = format!("part-{number:03}");
        add(&name, part.media_type, APPEND, &part.text);
    }
    add("kbuild", "text/cloud-config", PREPEND, config);
    if let Some(script) = script {
        add("zz-kbuild", SCRIPT, "", script);
    }
    whole + &format!("\n--{boundary}--\n")
}
