"""All that is carried. A setting that is not named here stays behind.

Names are patterns with * and braces, on a key's parts joined by dots, in lower case and with - for _.
"""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from safemcp.home import formats


class Kind(Enum):
    """What a value must be in order to come along. values.py has the test for each."""

    WORD = "a switch, a number, a version or a list of names"
    TEXT = "a line of text with no URL in it"
    REGISTRY = "URLs that a tool connects to"
    CERTIFICATES = "the path of a store of certificates"
    JAVA_OPTIONS = "options for the JVM, of which the known ones are kept"


Keys = Mapping[Kind, str]


class Source(NamedTuple):
    """One tool's settings.

    Attributes:
        files: The user's and the system's, of which later ones win. One that needs an unset variable is passed over.
        target: Where they go in the commands' HOME.
        prefixes: A variable that is one of these and a key's last part sets that key.
        searched: The tool also finds the user's file by looking in each directory above the project.
    """

    tool: str
    format: formats.Format
    files: str
    target: str
    keys: Keys
    prefixes: tuple[str, ...] = ()
    searched: bool = False


# Where a tool looks if the variable is not set.
DEFAULTS = {
    "XDG_CONFIG_HOME": "~/.config",
    "CARGO_HOME": "~/.cargo",
    "GRADLE_USER_HOME": "~/.gradle",
    "NPM_CONFIG_USERCONFIG": "~/.npmrc",
    "GIT_CONFIG_SYSTEM": "/etc/gitconfig",
}

_NPM = {
    Kind.REGISTRY: "registry @*:registry disturl",
    Kind.CERTIFICATES: "cafile",
    Kind.WORD: """strict-ssl save save-{exact,prefix} engine-strict legacy-peer-deps strict-peer-{deps,dependencies}
        ignore-{scripts,engines} fund audit audit-level update-notifier package-lock lockfile-version loglevel progress
        prefer-{offline,online,dedupe} fetch-{retries,timeout,retry-*} maxsockets install-strategy before
        min-release-age minimum-release-age auto-install-peers shamefully-hoist node-linker network-timeout
        init-{license,version}""",
    Kind.TEXT: "init{-,.}author{-,.}{name,email}",
}
_PIP = {
    Kind.REGISTRY: "*.{index-url,extra-index-url,find-links}",
    Kind.CERTIFICATES: "*.cert",
    Kind.WORD: """*.{trusted-host,timeout,default-timeout,retries,no-index,pre,prefer-binary,only-binary,no-binary}
        *.{require-virtualenv,require-hashes,disable-pip-version-check,no-cache-dir,progress-bar,uploaded-prior-to}""",
}
_UV = {
    Kind.REGISTRY: "{,pip.}{index-url,extra-index-url,find-links} index.url python-install-mirror",
    Kind.WORD: """index.{name,default,explicit,format} {,pip.}{index-strategy,resolution,prerelease,exclude-newer}
        {,pip.}{link-mode,compile-bytecode,no-build,no-index} native-tls system-certs offline allow-insecure-host
        python-{preference,downloads} concurrent-{downloads,builds,installs} http-timeout add-bounds""",
}
_CARGO = {
    Kind.REGISTRY: "registries.*.index source.*.registry",
    Kind.CERTIFICATES: "http.cainfo",
    Kind.WORD: """source.*.replace-with registry.default registries.*.protocol net.{retry,offline,git-fetch-with-cli}
        http.{timeout,multiplexing,check-revoke} build.{jobs,incremental,target} term.{color,verbose} cargo-new.vcs
        profile.*.{debug,opt-level,incremental,lto,codegen-units} resolver.incompatible-rust-versions""",
}
_REPOSITORY = "profiles.profile.{repositories.repository,pluginrepositories.pluginrepository}"
_MAVEN = {
    Kind.REGISTRY: f"mirrors.mirror.url {_REPOSITORY}.url",
    Kind.WORD: f"""offline interactivemode plugingroups.plugingroup activeprofiles.activeprofile
        mirrors.mirror.{{id,mirrorof,layout,blocked}} profiles.profile.{{id,activation.activebydefault,activation.jdk}}
        {_REPOSITORY}.{{id,layout}} {_REPOSITORY}.{{releases,snapshots}}.{{enabled,updatepolicy,checksumpolicy}}
        profiles.profile.properties.{{maven.compiler.{{source,target,release}},project.build.sourceencoding}}""",
}
_GRADLE = {
    Kind.WORD: "org.gradle.{daemon,parallel,caching,configuration-cache,configureondemand,workers.max,console}",
    Kind.JAVA_OPTIONS: "org.gradle.jvmargs",
    Kind.CERTIFICATES: "systemprop.javax.net.ssl.truststore",
}
_GO = {
    Kind.REGISTRY: "goproxy",
    Kind.WORD: "go{private,noproxy,nosumdb,insecure,sumdb,toolchain,111module} cgo-enabled",
}
_YARN = {
    Kind.REGISTRY: "{,npmscopes.*.}npmregistryserver",
    Kind.CERTIFICATES: "{httpscafilepath,cafilepath}",
    Kind.WORD: "enable{strictssl,telemetry,scripts,globalcache} nodelinker httptimeout unsafehttpwhitelist",
}

SOURCES = (
    Source(
        "npm",
        formats.ASSIGNMENTS,
        "/etc/npmrc /usr/etc/npmrc /usr/local/etc/npmrc $NPM_CONFIG_GLOBALCONFIG $NPM_CONFIG_USERCONFIG",
        ".npmrc",
        _NPM,
        ("NPM_CONFIG_", "npm_config_"),
    ),
    Source("pnpm", formats.ASSIGNMENTS, "$XDG_CONFIG_HOME/pnpm/rc", ".config/pnpm/rc", _NPM),
    Source("yarn", formats.WORDS, "~/.yarnrc", ".yarnrc", _NPM, ("YARN_",), searched=True),
    Source("yarn", formats.YAML, "~/.yarnrc.yml", ".yarnrc.yml", _YARN, searched=True),
    Source(
        "pip",
        formats.INI,
        "/etc/xdg/pip/pip.conf /etc/pip.conf ~/.pip/pip.conf $XDG_CONFIG_HOME/pip/pip.conf $PIP_CONFIG_FILE",
        ".config/pip/pip.conf",
        _PIP,
        ("PIP_",),
    ),
    Source(
        "uv",
        formats.TOML,
        "/etc/uv/uv.toml /etc/xdg/uv/uv.toml $XDG_CONFIG_HOME/uv/uv.toml $UV_CONFIG_FILE",
        ".config/uv/uv.toml",
        _UV,
        ("UV_",),
    ),
    Source(
        "cargo", formats.TOML, "$CARGO_HOME/config.toml $CARGO_HOME/config", ".cargo/config.toml", _CARGO, searched=True
    ),
    Source(
        "maven",
        formats.MAVEN,
        "/etc/maven/settings.xml $M2_HOME/conf/settings.xml $MAVEN_HOME/conf/settings.xml ~/.m2/settings.xml",
        ".m2/settings.xml",
        _MAVEN,
    ),
    Source("gradle", formats.PROPERTIES, "$GRADLE_USER_HOME/gradle.properties", ".gradle/gradle.properties", _GRADLE),
    Source("go", formats.ASSIGNMENTS, "$XDG_CONFIG_HOME/go/env $GOENV", ".config/go/env", _GO, ("",)),
    Source("asdf", formats.WORDS, "~/.tool-versions", ".tool-versions", {Kind.WORD: "*"}, searched=True),
    Source(
        "mise",
        formats.TOML,
        "$XDG_CONFIG_HOME/mise/config.toml $MISE_GLOBAL_CONFIG_FILE",
        ".config/mise/config.toml",
        {Kind.WORD: "tools.* settings.idiomatic-version-file-enable-tools"},
    ),
)

# Variables that no prefix above leads to.
VARIABLES: Mapping[str, Keys] = {
    "git": {Kind.TEXT: "git-{author,committer}-{name,email} email"},
    "npm": {Kind.REGISTRY: "corepack-npm-registry"},
    "yarn": {Kind.REGISTRY: "yarn-npm-registry-server"},
    "uv": {Kind.REGISTRY: "uv-{index,default-index}"},
    "cargo": {
        Kind.REGISTRY: "cargo-registries-*-index",
        Kind.CERTIFICATES: "cargo-http-cainfo",
        Kind.WORD: "cargo-{net-retry,net-offline,net-git-fetch-with-cli,build-jobs,incremental} rust-backtrace",
    },
    "java": {Kind.JAVA_OPTIONS: "{maven,gradle,java}-opts java-tool-options"},
    "asdf": {Kind.WORD: "asdf-*-version"},
    "mise": {Kind.WORD: "mise-*-version"},
    "nix": {Kind.CERTIFICATES: "nix-ssl-cert-file"},
}

JAVA_OPTION = (
    r"-X(?:mx|ms|ss)\d+[kKmMgG]?|-XX:[+-]\w+|-XX:\w+=[\d.]+[kKmMgG]?"
    r"|-D(?:file\.encoding|user\.(?:language|country|timezone)|java\.net\.preferIPv4Stack)=[\w/+-]+"
)

GIT: Keys = {
    Kind.TEXT: "{user,author,committer}.{name,email} core.commentchar",
    Kind.WORD: """user.useconfigonly init.defaultbranch core.{autocrlf,eol,safecrlf,whitespace,quotepath,abbrev}
        pull.{rebase,ff} push.{default,autosetupremote,followtags} fetch.{prune,prunetags} commit.cleanup
        merge.{ff,conflictstyle,renames,renamelimit} diff.{algorithm,renames,renamelimit} rerere.{enabled,autoupdate}
        rebase.{autostash,autosquash,updaterefs} branch.{autosetupmerge,autosetuprebase,sort} tag.sort apply.whitespace
        {transfer,fetch}.fsckobjects i18n.{commitencoding,logoutputencoding} submodule.recurse format.signoff
        status.showuntrackedfiles log.{date,follow} advice.* http.{version,postbuffer} protocol.version""",
    Kind.CERTIFICATES: "http.{,*.}{sslcainfo,sslcapath}",
}
# Keys that name a file whose text is copied, and that file's name in git's own directory.
GIT_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
