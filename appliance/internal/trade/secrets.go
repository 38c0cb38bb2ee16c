//go:build linux

package trade

import (
	"context"
	"crypto/ed25519"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"

	"golang.org/x/crypto/ssh"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/guestssh"
	"github.com/berth/berth/components/vault"
)

func bundlePath(contract types.NamespacedName) string {
	return "contracts/" + contract.String() + "/bundle"
}

func sshKeyPath(contract types.NamespacedName) string {
	return "contracts/" + contract.String() + "/ssh-key"
}

// Prepare stores the secrets of a contract that is yet to be made, with a new SSH key whose public half it returns.
func (m *Market) Prepare(ctx context.Context, contract types.NamespacedName, secrets api.ContractSecrets) (api.SSHKey, error) {
	if err := errors.Join(api.CheckContractName(contract.Name), api.CheckName(contract.Namespace), secrets.Check()); err != nil {
		return api.SSHKey{}, apierrors.NewBadRequest(err.Error())
	}
	if err := m.Objects.Get(ctx, contract, new(api.ComputeContract)); err == nil {
		return api.SSHKey{}, apierrors.NewBadRequest(fmt.Sprintf("there is a VM %s already: choose another name, or run `berth vm release %[1]s --wait`", contract.Name))
	} else if !apierrors.IsNotFound(err) {
		return api.SSHKey{}, err
	}
	public, private, _ := ed25519.GenerateKey(nil) // the default source never fails
	block, errPrivate := ssh.MarshalPrivateKey(private, "")
	authorized, errPublic := ssh.NewPublicKey(public)
	bundle, errBundle := json.Marshal(secrets.Files)
	err := errors.Join(errPrivate, errPublic, errBundle, m.dropSecrets(ctx, contract))
	if err == nil {
		err = m.Vault.Create(ctx, sshKeyPath(contract), pem.EncodeToMemory(block))
	}
	if err == nil && len(secrets.Files) > 0 {
		err = m.Vault.Create(ctx, bundlePath(contract), bundle)
	}
	if err != nil {
		return api.SSHKey{}, fmt.Errorf("store the contract's secrets: %w", err)
	}
	return api.SSHKey{Public: guestssh.Line(authorized)}, nil
}

// SSHKey returns the private half of the key that Prepare made.
func (m *Market) SSHKey(ctx context.Context, c *api.ComputeContract) (api.SSHKey, error) {
	private, err := m.Vault.Get(ctx, sshKeyPath(types.NamespacedName{Namespace: c.Namespace, Name: c.Name}))
	if errors.Is(err, vault.ErrNotFound) {
		err = apierrors.NewBadRequest(fmt.Sprintf("Berth keeps no SSH key for %s: name your own with --identity", c.Name))
	}
	return api.SSHKey{Private: string(private)}, err
}

func (m *Market) dropSecrets(ctx context.Context, contract types.NamespacedName) error {
	return errors.Join(m.Vault.Delete(ctx, bundlePath(contract)), m.Vault.Delete(ctx, sshKeyPath(contract)))
}
