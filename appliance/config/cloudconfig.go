package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/crypto/ssh"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

// typoDistance is how many edits a key may be from a known one and still be taken for a slip.
const typoDistance = 2

// cloudConfig reads the keys that Berth acts on, and warns of each other one.
func (in *reading) cloudConfig(root *yamltree.Node) error {
	// An fqdn outranks the domain in a hostname, whichever comes first.
	for _, key := range []string{"fqdn", "hostname"} {
		var name string
		var decoder yamltree.Decoder
		if err := decoder.Decode(root.Take(key), &name, key); err != nil {
			return err
		}
		if err := in.cfg.setName(name); err != nil {
			return decoder.Fault(key, err)
		}
	}
	for _, entry := range root.Entries {
		var err error
		switch entry.Key {
		case "berth":
			err = in.schema(entry.Value)
		case "ntp":
			err = in.ntp(entry.Value)
		case "ssh_authorized_keys", "ssh-authorized-keys":
			err = in.authorizedKeys(entry.Value, entry.Key)
		case "write_files", "write-files":
			err = in.writeFiles(entry.Value)
		case "users", "user":
			err = in.users(entry.Value, entry.Key)
		default:
			in.warn(entry.At.Say("%s is ignored: %s", yamltree.Join("", entry.Key), whyIgnored(entry.Key)))
		}
		if err != nil {
			return err
		}
	}
	// Keys are a set, and forms that merge them in another order mean the same.
	slices.Sort(in.cfg.SSHAuthorizedKeys)
	return nil
}

func whyIgnored(key string) string {
	nearest, distance := yamltree.Nearest(key, append(yamltree.Keys[Machine](), "berth", "users", "write_files"))
	switch {
	case key == "network":
		return `the machine's network goes in the seed's network-config, and the clusters' under "berth:"`
	case slices.Contains(yamltree.Keys[Config](), key):
		return `it belongs under "berth:"`
	case distance <= min(typoDistance, len(nearest)/2):
		return fmt.Sprintf("did you mean %q?", nearest)
	}
	return "Berth does not act on it"
}

// setName takes a host name with or without a domain. The first name with a domain stays the FQDN.
func (m *Machine) setName(written string) error {
	if written == "" {
		return nil
	}
	name := strings.TrimSuffix(strings.ToLower(written), ".")
	label, domain, _ := strings.Cut(name, ".")
	if len(validation.IsDNS1123Subdomain(name)) > 0 || len(validation.IsDNS1123Label(label)) > 0 {
		return fmt.Errorf("%.80q is not a host name: use up to 63 letters, digits and dashes, with a letter or digit at each end", written)
	}
	m.Hostname = label
	if m.FQDN == "" && domain != "" {
		m.FQDN = name
	}
	return nil
}

func (in *reading) ntp(node *yamltree.Node) error {
	ntp := &in.cfg.NTP
	decoder := yamltree.Decoder{Unknown: func(at yamltree.Place, path, _ string) {
		in.warn(at.Say("%s is ignored: Berth takes enabled, servers and pools", path))
	}}
	if err := decoder.Decode(node, ntp, "ntp"); err != nil {
		return err
	}
	if !ntp.Off() {
		ntp.Enabled = nil
	}
	return cmp.Or(checkTimeServers(&decoder, "ntp.servers", ntp.Servers), checkTimeServers(&decoder, "ntp.pools", ntp.Pools))
}

func checkTimeServers(decoder *yamltree.Decoder, path string, servers []string) error {
	for i, server := range servers {
		servers[i] = strings.ToLower(server)
		host, port, err := net.SplitHostPort(servers[i])
		if err != nil {
			host, port = servers[i], "123"
		}
		_, err = strconv.ParseUint(port, 10, 16)
		if err != nil || net.ParseIP(host) == nil && len(validation.IsDNS1123Subdomain(strings.TrimSuffix(host, "."))) > 0 {
			return decoder.Fault(fmt.Sprintf("%s[%d]", path, i), fmt.Errorf("%.80q is not a host name or an IP address", server))
		}
	}
	return nil
}

// users takes the keys of every user, from a list of users, one user, or users by name.
func (in *reading) users(node *yamltree.Node, path string) error {
	users := node.AsList()
	if node.Kind == yamltree.Map && path == "users" && node.Get("name").Kind == yamltree.Null {
		users = nil
		for _, entry := range node.Entries {
			users = append(users, entry.Value)
		}
	}
	for _, user := range users {
		var ignored []string
		if user.Kind == yamltree.Scalar && user.Text != "default" {
			ignored = []string{"a name without keys"}
		}
		for _, entry := range user.Entries {
			switch {
			case entry.Key == "ssh_authorized_keys" || entry.Key == "ssh-authorized-keys":
				if err := in.authorizedKeys(entry.Value, path+"."+entry.Key); err != nil {
					return err
				}
			case entry.Key != "name" || entry.Value.Text != "berth":
				ignored = append(ignored, yamltree.Join("", entry.Key))
			}
		}
		if len(ignored) > 0 {
			in.warn(user.At.Say("%s: ignored: %.200s; Berth makes no accounts, and every key logs in as berth", path, strings.Join(ignored, ", ")))
		}
	}
	return nil
}

func (in *reading) authorizedKeys(node *yamltree.Node, path string) error {
	for _, item := range node.AsList() {
		if item.Kind != yamltree.Scalar && item.Kind != yamltree.Null {
			return item.At.Errorf(`%s: expected a public key; put quotes around one whose comment has ": "`, path)
		}
		for line := range strings.Lines(item.Text) {
			if err := in.addKey(line); errors.Is(err, errKeyOptions) {
				in.warn(item.At.Say("%s: a key is ignored: %v", path, err))
			} else if err != nil {
				return item.At.Errorf("%s: %w", path, err)
			}
		}
	}
	return nil
}

var errKeyOptions = errors.New("it has options that Berth cannot enforce, such as from= or command=; remove them to let it log in")

// addKey takes one line of authorized_keys. Its errors never quote the line, which may be a private key.
func (in *reading) addKey(line string) error {
	if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
		return nil
	}
	if strings.Contains(line, "PRIVATE KEY") {
		return errors.New("this is a private key: keep it secret, and give the line in its .pub file")
	}
	key, comment, options, _, err := ssh.ParseAuthorizedKey([]byte(line))
	if err != nil {
		return errors.New("this is not an SSH public key: give the whole line of a .pub file, like ssh-ed25519 AAAA... you@host")
	}
	// Berth offers no forwarding or shell in any case. To drop any other option would let in more than was meant.
	if slices.ContainsFunc(options, func(option string) bool { return option != "restrict" && !strings.HasPrefix(option, "no-") }) {
		return errKeyOptions
	}
	text := strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key)))
	if in.keys[text] {
		return nil
	}
	in.keys[text] = true
	if comment = strings.TrimSpace(comment); comment != "" && yamltree.Printable(comment) {
		text += " " + comment
	}
	in.cfg.SSHAuthorizedKeys = append(in.cfg.SSHAuthorizedKeys, text)
	return nil
}
