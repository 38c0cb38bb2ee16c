package cli

import (
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/guestssh"
)

func TestOnlyAReportedHostKeyIsAccepted(t *testing.T) {
	public, private, _ := ed25519.GenerateKey(nil)
	other, _, _ := ed25519.GenerateKey(nil)
	reported, _ := ssh.NewPublicKey(public)
	impostor, _ := ssh.NewPublicKey(other)
	block, _ := ssh.MarshalPrivateKey(private, "")
	identity := filepath.Join(t.TempDir(), "key")
	if err := os.WriteFile(identity, pem.EncodeToMemory(block), 0o600); err != nil {
		t.Fatal(err)
	}
	contract := new(api.ComputeContract)
	contract.Status.Contract.HostKeys = []string{strings.TrimSpace(string(ssh.MarshalAuthorizedKey(reported)))}
	config, err := sshConfig(new(cobra.Command), nil, contract, "root", identity)
	if err != nil {
		t.Fatal(err)
	}
	if err := config.HostKeyCallback("web", nil, reported); err != nil {
		t.Errorf("the reported key: %v", err)
	}
	if err := config.HostKeyCallback("web", nil, impostor); !errors.Is(err, guestssh.ErrHostKey) {
		t.Errorf("another key: got %v", err)
	}
}
