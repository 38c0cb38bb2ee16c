//go:build linux

package requester

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/appliance/api"
)

const (
	fetchSecretsPath = "/usr/local/sbin/berth-fetch-secrets"
	// refetchSecrets runs at each boot, since runcmd runs once and a boot loses the secrets under /run.
	// At the first boot the script is not there yet, and runcmd does the fetch.
	refetchSecrets = `test ! -x "$0" || exec systemd-run --no-block --unit=berth-secrets -p Type=oneshot -p RemainAfterExit=yes -p Restart=on-failure "$0" "$@"`
)

//go:embed fetch-secrets.sh
var fetchSecrets string

//go:embed start-node.sh
var startNode string

// launchNode puts the script in a file, because systemd would expand its variables in an argument.
// Pods outlive the agent, so only the agent is ended with the unit.
const launchNode = `printf %s "$0" >/run/berth-node.sh && exec systemd-run --no-block --unit=berth-node ` +
	`-p Restart=on-failure -p RestartSec=2 -p KillMode=process -p Delegate=yes -p TasksMax=infinity -p StandardOutput=journal+console ` +
	`/bin/sh /run/berth-node.sh "$@"`

// nodeCommand returns what starts the node agent at each boot.
func nodeCommand(agent api.Download, origin string) []string {
	return []string{"sh", "-c", launchNode, startNode, cmp.Or(agent.Base, origin), cmp.Or(agent.X8664, "none"), cmp.Or(agent.AArch64, "none")}
}

type writtenFile struct {
	Path        string `yaml:"path"`
	Permissions string `yaml:"permissions"`
	Append      bool   `yaml:"append,omitempty"`
	Content     string `yaml:"content"`
}

// additions are what a requester needs in every guest.
type additions struct {
	Boot  [][]string    `yaml:"bootcmd"`
	Files []writtenFile `yaml:"write_files,omitempty"`
	Run   [][]string    `yaml:"runcmd,omitempty"`
}

// composeUserData returns the user's cloud-config with some commands, the keys and the fetch of the secrets ahead of its
// own entries. It edits the YAML tree, so every other scalar reaches cloud-init as it was written.
// boot are the commands of each boot.
func composeUserData(own string, keys []string, secretsURL, audience string, boot ...[]string) (string, error) {
	root, err := parseCloudConfig(own)
	if err != nil {
		return "", fmt.Errorf("the user data: %w", err)
	}
	extra := additions{Boot: boot}
	var authorized strings.Builder
	for i, line := range keys {
		key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(line))
		if err != nil {
			return "", fmt.Errorf("SSH key %d is not a line of authorized_keys: give the contents of a .pub file", i+1)
		}
		// A key's comment is left out: it often names a person, and user data is public.
		authorized.Write(ssh.MarshalAuthorizedKey(key))
	}
	if authorized.Len() > 0 {
		extra.Files = append(extra.Files, writtenFile{Path: "/root/.ssh/authorized_keys", Permissions: "0600", Append: true, Content: authorized.String()})
	}
	if secretsURL != "" {
		extra.Files = append(extra.Files, writtenFile{Path: fetchSecretsPath, Permissions: "0700", Content: fetchSecrets})
		extra.Run = [][]string{{fetchSecretsPath, secretsURL, audience}}
		extra.Boot = append(extra.Boot, []string{"sh", "-c", refetchSecrets, fetchSecretsPath, secretsURL, audience})
	}
	var lists yaml.Node
	if err := lists.Encode(extra); err != nil {
		return "", err
	}
	for i := 0; i < len(lists.Content); i += 2 {
		if err := prepend(root, lists.Content[i], lists.Content[i+1]); err != nil {
			return "", fmt.Errorf("the user data: %w", err)
		}
	}
	text, err := yaml.Marshal(root)
	return "#cloud-config\n" + string(text), err
}

func parseCloudConfig(text string) (*yaml.Node, error) {
	text = strings.TrimLeft(text, "\ufeff \t\r\n")
	if header, _, _ := strings.Cut(text, "\n"); text != "" && !strings.EqualFold(strings.TrimSpace(header), "#cloud-config") {
		return nil, errors.New("its first line must be #cloud-config; put a script under runcmd")
	}
	var document yaml.Node
	// The header becomes an empty line, which keeps the numbers in a message right.
	_, body, _ := strings.Cut(text, "\n")
	documents := yaml.NewDecoder(strings.NewReader("\n" + body))
	if err := documents.Decode(&document); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if !errors.Is(documents.Decode(new(yaml.Node)), io.EOF) {
		return nil, errors.New("it must be one YAML document: remove the --- within it")
	}
	if len(document.Content) == 0 || document.Content[0].Tag == "!!null" {
		return &yaml.Node{Kind: yaml.MappingNode}, nil
	}
	root := document.Content[0]
	if root.Kind != yaml.MappingNode {
		return nil, fmt.Errorf("line %d: expected keys with values", root.Line)
	}
	// Decoding finds repeated keys, of which cloud-init would keep only the last.
	return root, root.Decode(new(map[string]yaml.Node))
}

func prepend(mapping, key, list *yaml.Node) error {
	for i := 0; i < len(mapping.Content); i += 2 {
		if mapping.Content[i].Value == "<<" {
			return fmt.Errorf("line %d: write the keys out in place of the merge", mapping.Content[i].Line)
		}
		if mapping.Content[i].Value != key.Value {
			continue
		}
		own := mapping.Content[i+1]
		if own.Tag != "!!null" && (own.Kind != yaml.SequenceNode || own.Anchor != "") {
			return fmt.Errorf("line %d: %s must be a list, with no anchor or alias", own.Line, key.Value)
		}
		list.Content, mapping.Content[i+1] = append(list.Content, own.Content...), list
		return nil
	}
	mapping.Content = append(mapping.Content, key, list)
	return nil
}
