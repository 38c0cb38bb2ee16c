//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	bao "github.com/openbao/openbao/api/v2"

	"github.com/berth/berth/components/openbao/baotest"
	"github.com/berth/berth/tests/internal/rig"
)

func TestStatusWarnsOfTokensAndCertificates(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t)
	server := baotest.Start(t, h.Namespace)
	token, err := server.Root.Auth().Token().Create(&bao.TokenCreateRequest{Policies: []string{"berth"}})
	rig.Check(t, err)
	// Nothing listens at the authority's address.
	config := fmt.Sprintf("vault: {openbao: {address: %q, tokenFile: %q}}\nsharedPort: {url: 'https://berth.test', acmeDirectory: 'https://127.0.0.1:1'}\n",
		baotest.Address, h.File(token.Auth.ClientToken))
	h.Serve(config)
	web := h.Create("web")
	ownPort := fmt.Sprint("https://127.0.0.1:", h.Object("web").Status.Front.Port)
	web.Kubectl("--server", ownPort, "create", "ingress", "shop", "--default-backend", "shop:80")
	rig.Eventually(t, func() error {
		status := h.Berth("status")
		for _, want := range []string{"the OpenBao token cannot be renewed past", ".berth.test has no certificate", "the next order waits until"} {
			if !strings.Contains(status, want) {
				return fmt.Errorf("the status lacks %q:\n%s", want, status)
			}
		}
		return nil
	})

	t.Log("the stored configuration has no default, whose key an earlier release might refuse after a rollback")
	h.Berth("config", "apply", h.File(config+"limits: {cpus: 2}"))
	stored, err := os.ReadFile(filepath.Join(h.State, "config.json"))
	rig.Check(t, err)
	if text := string(stored); !strings.Contains(text, `"cpus": 2`) || strings.Contains(text, "memory") || strings.Contains(text, "mount") {
		t.Errorf("config.json has %s", text)
	}
}
