package atproto

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/bluesky-social/indigo/atproto/syntax"
)

var errNoAccount = errors.New("no account has this handle")

// ResolveHandle returns the DID that a handle's domain names, if that DID's document names the handle in turn.
func (n *Network) ResolveHandle(ctx context.Context, text string) (string, error) {
	handle, err := syntax.ParseHandle(text)
	if err != nil || !handle.AllowedTLD() {
		return "", errNoAccount
	}
	handle = handle.Normalize()
	did, err := n.namedBy(ctx, handle)
	if errors.Is(err, identity.ErrHandleNotFound) {
		return "", errNoAccount
	} else if err != nil {
		return "", err
	}
	// The account may have taken the handle since its document was last read.
	_ = n.directory.Purge(ctx, did.AtIdentifier()) // a cache in memory does not fail
	owner, err := n.Identity(ctx, did.String())
	if errors.Is(err, ErrNotFound) {
		return "", fmt.Errorf("%w: it leads to %.160s, which does not exist", errNoAccount, did)
	} else if err != nil {
		return "", err
	}
	if declared, _ := owner.DeclaredHandle(); declared != handle {
		return "", fmt.Errorf("%w: it leads to %.160s, whose DID document does not name it", errNoAccount, did)
	}
	return did.String(), nil
}

// HandleOf returns the handle in a DID's document if that leads back to the DID, and otherwise "".
func (n *Network) HandleOf(ctx context.Context, did string) string {
	owner, err := n.Identity(ctx, did)
	if err != nil {
		return ""
	}
	handle, err := owner.DeclaredHandle()
	if err != nil || !handle.AllowedTLD() {
		return ""
	}
	if named, err := n.namedBy(ctx, handle); err != nil || named.String() != did {
		return ""
	}
	return handle.String()
}

// namedBy asks a handle's domain for its DID. DNS has no say about a name in the host table.
func (n *Network) namedBy(ctx context.Context, handle syntax.Handle) (syntax.DID, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	resolver := identity.BaseDirectory{HTTPClient: *n.HTTP}
	for name := range n.hosts {
		if strings.HasSuffix("."+handle.String(), "."+strings.TrimSuffix(strings.ToLower(name), ":443")) {
			return resolver.ResolveHandleWellKnown(ctx, handle)
		}
	}
	return resolver.ResolveHandle(ctx, handle)
}
