package config_test

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
)

func TestNodes(t *testing.T) {
	const file = "nodes:\n  smallest: {cpus: 2}\n  policy: Only-Me\n  mirrors: {Registry.Example.org: [https://mirror.example.org]}\n  userData: |\n    #cloud-config\n    packages: [htop]\n"
	cfg, err := config.Parse([]byte(strings.ReplaceAll(file, "\n", "\r\n")))
	if err != nil {
		t.Fatal(err)
	}
	if n := cfg.Nodes; n.UserData != "#cloud-config\npackages: [htop]\n" || n.Smallest != (config.NodeSize{CPUs: 2, Memory: 2 << 30, Disk: 20 << 30}) ||
		n.Policy != "only-me" || len(n.Mirrors["registry.example.org"]) != 1 {
		t.Errorf("got %+v", n)
	}
	saved, _ := json.Marshal(cfg)
	if again, err := config.Parse(saved); err != nil || !reflect.DeepEqual(again, cfg) {
		t.Errorf("the saved configuration does not read the same: %v", err)
	}

	sum := strings.Repeat("ab", 32)
	for settings, want := range map[string]string{
		"podsPerNode: 0": "nodes.podsPerNode", "hold: 0s": "nodes.hold", "smallest: {memory: 1Mi}": "nodes.smallest.memory",
		"userData: 'packages: []'": "#cloud-config", `userData: "#cloud-config\n\e[2J"`: "control characters",
		"mirrors: {../etc: [https://a.example]}": "by its host", `mirrors: {a.example: ['https://a.example/"']}`: "letters, digits",
		"downloads: {base: 'https://a.example/$HOME'}":                    "letters, digits",
		"downloads: {agent: {x86_64: " + sum + ", aarch64: " + sum + "}}": "nodes.downloads.dir or",
	} {
		if _, err := config.Parse([]byte("nodes: {" + settings + "}")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives %v, want %q", settings, err, want)
		}
	}
}
