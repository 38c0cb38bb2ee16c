//go:build linux

package localmarkets

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/accounts"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/components/atproto"
)

// SetSSHKeys makes an app's repo claim these lines of authorized_keys, and no other SSH key. It skips a line that is no key, and reports it.
func (s *Services) SetSSHKeys(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus, lines []string) (invalid error) {
	m := s.markets.Get(domainOf(network.Name))
	claimed, err := m.Keys(ctx, app.DID, atproto.KeyBindingNSID)
	var wanted []string
	for i, line := range lines {
		key, errKey := accounts.ParseSSHKey(line)
		if errKey != nil {
			invalid = quota.Invalid(fmt.Errorf("ssh.authorizedKeys[%d]: %w", i, errKey))
			continue
		}
		if wanted = append(wanted, key.ID); err == nil && !slices.Contains(claimed, key.ID) {
			err = m.Write(ctx, app.DID, atproto.KeyBindingNSID, key.ID,
				map[string]any{"keyId": key.Key, "challenge": app.DID, "service": accounts.SSHService, "createdAt": atproto.Now()})
		}
	}
	for _, id := range claimed {
		if err == nil && strings.HasPrefix(id, accounts.SSHKeyPrefix) && !slices.Contains(wanted, id) {
			err = m.Write(ctx, app.DID, atproto.KeyBindingNSID, id, nil)
		}
	}
	if err != nil {
		return err
	}
	return invalid
}
