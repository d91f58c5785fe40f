//! The `modules.*` files that kmod reads, as text and as tries.

use anyhow::Result;

use super::module::{Module, normalize};
use super::table::Table;
use super::trie::Trie;

/// Each file's name and content.
pub fn render(table: &Table) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let mut dep = String::new();
    let mut alias = String::from("# Aliases extracted from modules themselves.\n");
    let mut softdep = String::from("# Soft dependencies extracted from modules themselves.\n");
    let mut weakdep = String::from("# Weak dependencies extracted from modules themselves.\n");
    let mut symbols = String::from("# Aliases for symbols, used by symbol_request().\n");
    let [
        mut dep_bin,
        mut alias_bin,
        mut symbols_bin,
        mut builtin,
        mut builtin_alias,
    ] = <[Trie; 5]>::default();

    for ((module, needed), priority) in table.modules.iter().zip(table.dependencies()?).zip(0..) {
        let name = &module.name;
        let mut line = format!("{}:", module.path);
        line.extend(needed.iter().flat_map(|other| [" ", &other.path]));
        dep_bin.insert(name.clone(), &line, priority);
        dep.extend([&line, "\n"]);
        for pattern in &module.aliases {
            alias += &format!("alias {pattern} {name}\n");
            alias_bin.insert(normalize(pattern), name, priority);
        }
        for symbol in &module.exports {
            symbols += &format!("alias symbol:{symbol} {name}\n");
            symbols_bin.insert(format!("symbol:{symbol}"), name, priority);
        }
        softdep.extend(
            module
                .softdeps
                .iter()
                .map(|on| format!("softdep {name} {on}\n")),
        );
        weakdep.extend(
            module
                .weakdeps
                .iter()
                .map(|on| format!("weakdep {name} {on}\n")),
        );
    }
    for name in &table.builtin {
        builtin.insert(name.clone(), "", 0);
    }
    for (pattern, name) in &table.builtin_aliases {
        builtin_alias.insert(normalize(pattern), name, 0);
    }
    let mut devname: String = table.modules.iter().filter_map(device_line).collect();
    if !devname.is_empty() {
        devname.insert_str(0, "# Device nodes to trigger on-demand module loading.\n");
    }
    Ok(vec![
        ("modules.alias", alias.into()),
        ("modules.alias.bin", alias_bin.encode()?),
        ("modules.builtin.alias.bin", builtin_alias.encode()?),
        ("modules.builtin.bin", builtin.encode()?),
        ("modules.dep", dep.into()),
        ("modules.dep.bin", dep_bin.encode()?),
        ("modules.devname", devname.into()),
        ("modules.softdep", softdep.into()),
        ("modules.symbols", symbols.into()),
        ("modules.symbols.bin", symbols_bin.encode()?),
        ("modules.weakdep", weakdep.into()),
    ])
}

/// The device node whose opening loads the module, if its aliases give both name and numbers.
fn device_line(module: &Module) -> Option<String> {
    let aliases = || module.aliases.iter();
    let node = aliases().find_map(|alias| alias.strip_prefix("devname:"))?;
    aliases().find_map(|alias| {
        let (kind, numbers) = match alias.split_once("-major-")? {
            ("char", numbers) => ('c', numbers),
            ("block", numbers) => ('b', numbers),
            _ => return None,
        };
        let (major, minor) = numbers.split_once('-')?;
        let (major, minor): (u32, u32) = (major.parse().ok()?, minor.parse().ok()?);
        Some(format!("{} {node} {kind}{major}:{minor}\n", module.name))
    })
}
