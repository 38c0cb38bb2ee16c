//go:build linux

package stores

import (
	"context"
	"errors"
	"strings"

	"github.com/berth/berth/components/vault"
)

// groupVault keeps the clusters' secrets for all of a group, and the others apart for each appliance.
type groupVault struct {
	vault.Vault
	appliance string
}

// shareVault returns one appliance's view of a group's vault. In the built-in vault it also stores a first secret, so that an
// appliance with a different key fails here, when it cannot read that secret.
func shareVault(ctx context.Context, shared vault.Vault, appliance string, builtIn bool) (vault.Vault, error) {
	const firstSecret = "group"
	if builtIn {
		err := shared.Create(ctx, firstSecret, []byte(appliance))
		if errors.Is(err, vault.ErrExists) {
			_, err = shared.Get(ctx, firstSecret)
		}
		if err != nil {
			return nil, err
		}
	}
	return groupVault{shared, appliance}, nil
}

func (v groupVault) at(path string) string {
	if strings.HasPrefix(path, "clusters/") {
		return path
	}
	return "appliances/" + v.appliance + "/" + path
}

func (v groupVault) Get(ctx context.Context, path string) ([]byte, error) {
	return v.Vault.Get(ctx, v.at(path))
}

func (v groupVault) Create(ctx context.Context, path string, secret []byte) error {
	return v.Vault.Create(ctx, v.at(path), secret)
}

func (v groupVault) Put(ctx context.Context, path string, secret []byte) error {
	return v.Vault.Put(ctx, v.at(path), secret)
}

func (v groupVault) Delete(ctx context.Context, path string) error {
	return v.Vault.Delete(ctx, v.at(path))
}
