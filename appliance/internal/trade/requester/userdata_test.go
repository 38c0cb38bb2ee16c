//go:build linux

package requester

import (
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

const publicKey = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB"

func TestUserDataKeepsItsMeaning(t *testing.T) {
	const own = "#cloud-config\npackage_update: yes\nmode: 0644\nquoted: 'no'\nruncmd:\n  - echo mine\nbootcmd:\n"
	want, err := composeUserData(own, []string{publicKey + " ann@home"}, "https://r.example/s", "api://x", sshCommand())
	if err != nil {
		t.Fatal(err)
	}
	for _, part := range []string{"package_update: yes\n", "mode: 0644\n", "quoted: 'no'\n", publicKey + "\n", "berth-link", "--unit=berth-secrets"} {
		if !strings.Contains(want, part) {
			t.Errorf("%q is not in:\n%s", part, want)
		}
	}
	if strings.Contains(want, "ann@home") || strings.Index(want, "api://x") > strings.Index(want, "echo mine") {
		t.Errorf("the key's comment is published, or the secrets come after the user's commands:\n%s", want)
	}
	for _, saved := range []string{"\ufeff" + own, strings.ReplaceAll(own, "\n", "\r\n"), "\n" + strings.Replace(own, "cloud-config", "Cloud-Config ", 1)} {
		if got, err := composeUserData(saved, []string{publicKey}, "https://r.example/s", "api://x", sshCommand()); got != want {
			t.Errorf("%q gives %v:\n%s", saved, err, got)
		}
	}
}

func TestBadUserDataIsNamed(t *testing.T) {
	for own, want := range map[string]string{
		"#!/bin/sh\n": "must be #cloud-config", "#cloud-config\n- a\n": "line 2", "#cloud-config\nbootcmd: x\n": "must be a list",
		"#cloud-config\na: 1\na: 2\n": "already defined", "#cloud-config\na: [\n": "line", "#cloud-config\na: 1\n---\nb: 2\n": "one YAML document",
	} {
		if _, err := composeUserData(own, nil, "", ""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", own, err, want)
		}
	}
}

func FuzzComposeUserData(f *testing.F) {
	for _, body := range []string{"", "{}", "bootcmd: [a]", "a: &x [1]\nb: *x", "--- \n# only a comment\n"} {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body string) {
		if text, err := composeUserData("#cloud-config\n"+body, nil, "", "", sshCommand()); err == nil {
			var read struct{ Bootcmd []yaml.Node }
			if err := yaml.Unmarshal([]byte(text), &read); err != nil || len(read.Bootcmd) == 0 {
				t.Errorf("%q gives %v:\n%s", body, err, text)
			}
		}
	})
}
