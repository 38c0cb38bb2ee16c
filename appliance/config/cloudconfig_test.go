package config_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
)

func TestEachIgnoredKeyAndPartGetsAWarning(t *testing.T) {
	want, _ := describe(t, sample())
	got, warnings := describe(t, multipart("a",
		part("text/cloud-config", header+"runcmd: [reboot]\npackages: [vim]\nhostnme: x\nclusters: []\nnetwork: {}\n"+machinePart()+berthPart),
		"Content-Disposition: attachment; filename=\"setup.sh\"\n"+part("text/x-shellscript", script),
		part("text/x-shellscript-per-boot", script), part("text/cloud-boothook", "echo"), part("text/plain", "#part-handler\n"),
		part("text/jinja2", "## template: jinja\n"+script), part("image/png", "x"), part("text/plain", "a note"),
	))
	if got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	configtest.WantMessages(t, warnings,
		"part 2 (setup.sh): a script is ignored", "part 3: a script", "part 4: a script", "part 5: a script", "part 6: a script",
		`part 7: a part of type "image/png" is ignored`, "part 8: this part is ignored",
		"part 1: line 2: runcmd is ignored", "line 3: packages is ignored", `did you mean "hostname"?`, `belongs under "berth:"`, "network-config")
}

func TestWarningsAreBounded(t *testing.T) {
	text := header
	for i := range 500 {
		text += strings.Repeat("k", i+1) + ": 1\n"
	}
	if _, warnings := describe(t, text); len(warnings) != 101 || !strings.Contains(warnings[100], "left out") {
		t.Errorf("got %d warnings, want 100 and a note", len(warnings))
	}
}

func TestHostNames(t *testing.T) {
	for text, want := range map[string][2]string{
		"hostname: a":                        {"a", ""},
		"hostname: 007":                      {"007", ""},
		"hostname: no":                       {"no", ""},
		"hostname: A.Example.org.":           {"a", "a.example.org"},
		"fqdn: b.example.org":                {"b", "b.example.org"},
		"hostname: a.lan\nfqdn: b.example.o": {"a", "b.example.o"},
	} {
		cfg, err := config.Parse([]byte(header + text))
		configtest.Must(t, err)
		if got := [2]string{cfg.Hostname, cfg.FQDN}; got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}

func TestKeys(t *testing.T) {
	one, two := configtest.Key(1), configtest.Key(2)
	for _, c := range []struct {
		text     string
		want     []string
		warnings []string
	}{
		{"ssh_authorized_keys: " + one, []string{one}, nil},
		{"ssh-authorized-keys: [" + two + ", " + one + ", " + one + " again]", []string{one, two}, nil},
		{"ssh_authorized_keys: |\n  # mine\n  " + one + "\n  restrict,no-pty " + two, []string{one, two}, nil},
		{"users:\n- default\n- name: berth\n  ssh_authorized_keys: [" + one + "]\nssh_authorized_keys: [" + two + "]", []string{one, two}, nil},
		{"users:\n- name: ann\n  passwd: hunter2\n  ssh_authorized_keys: [" + one + "]", []string{one}, []string{"line 3: users: ignored: name, passwd;"}},
		{"users:\n  ann:\n    ssh_authorized_keys: [" + one + "]", []string{one}, nil},
		{"user:\n  ssh_authorized_keys: [" + one + "]", []string{one}, nil},
		{"ssh_authorized_keys:\n- from=\"10.0.0.1\" " + one, nil, []string{"line 3: ssh_authorized_keys: a key is ignored"}},
		{"ssh_authorized_keys:\n- cert-authority " + one, nil, []string{"a key is ignored"}},
		{"ssh_authorized_keys: [\"" + one + " \\e[2J\"]", []string{one}, nil},
	} {
		cfg, warnings, err := config.Reader{}.Read([]byte(header + c.text))
		configtest.Must(t, err)
		if configtest.WantMessages(t, warnings, c.warnings...); !slices.Equal(cfg.SSHAuthorizedKeys, c.want) {
			t.Errorf("%q: got %q, want %q", c.text, cfg.SSHAuthorizedKeys, c.want)
		}
	}
}

func TestNTP(t *testing.T) {
	cfg, warnings, err := config.Reader{}.Read([]byte(header + "ntp:\n  enabled: true\n  ntp_client: chrony\n  servers: [Time.LAN, '192.0.2.1:1123']\n  pools: [pool.lan]\n"))
	configtest.Must(t, err)
	configtest.WantMessages(t, warnings, "line 4: ntp.ntp_client is ignored")
	if got := slices.Concat(cfg.NTP.Servers, cfg.NTP.Pools); cfg.NTP.Off() || !slices.Equal(got, []string{"time.lan", "192.0.2.1:1123", "pool.lan"}) {
		t.Errorf("got %+v", cfg.NTP)
	}
}

func TestMetaData(t *testing.T) {
	meta, err := config.ParseMetaData([]byte("\ufeff" + crlf("instance-id: i-42\nlocal-hostname: Quay.lan\nrack: 7\npublic-keys:\n  ann: ["+configtest.Key(2)+", junk]\n")))
	configtest.Must(t, err)
	cfg, warnings, err := config.Reader{MetaData: meta}.Read([]byte("## template: jinja\n" + header + "ssh_authorized_keys: " + configtest.Key(1) +
		"\nberth:\n  publicNames: ['{{ v1.instance_id }}', 'r{{ ds.meta_data.rack }}', '{{ local_hostname }}']\n"))
	configtest.Must(t, err)
	configtest.WantMessages(t, warnings, "meta-data: a key is ignored")
	got := slices.Concat([]string{cfg.Hostname, cfg.FQDN}, cfg.PublicNames, cfg.SSHAuthorizedKeys)
	if want := []string{"quay", "quay.lan", "i-42", "r7", "quay", configtest.Key(1), configtest.Key(2)}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if cfg, _, err = (config.Reader{MetaData: meta}).Read([]byte(sample())); err != nil || cfg.Hostname != "pier-1" || cfg.FQDN != "" {
		t.Errorf("got %+v, %v; want the host name of the user data", cfg, err)
	}
}
