//go:build linux

package localmarket

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/localmarket/internal/pds"
	"github.com/berth/berth/internal/refusal"
	"github.com/berth/berth/internal/tcpmss"
)

// A member is an app on another machine. It logs in with an invitation, and keeps a tunnel open to the dispatcher, which
// serves the app's origin. So it needs no name, certificate or open port.
const (
	tunnelPath    = "/tunnel"
	linkKeyHeader = "Berth-Link-Key"
)

// members has the invitations and the open tunnels.
type members struct {
	invitations *pds.Invitations
	changed     func()

	mu sync.Mutex
	// tunnels has them by the app's name.
	tunnels map[string]*ingress.Tunnel
}

func appOf(host string) string {
	name, _, _ := strings.Cut(strings.ToLower(host), ".")
	return name
}

func (ms *members) tunnel(app string) *ingress.Tunnel {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	return ms.tunnels[app]
}

func (ms *members) disconnect(handle syntax.Handle) {
	if tunnel := ms.tunnel(appOf(handle.String())); tunnel != nil {
		tunnel.Close()
	}
}

// ServeHTTP answers for an app that is down with a 404, which callers try again.
func (ms *members) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if tunnel := ms.tunnel(appOf(r.Host)); tunnel != nil {
		tunnel.ServeHTTP(w, r)
		return
	}
	http.NotFound(w, r)
}

// hold serves a tunnel until it or ctx ends. It replaces an earlier one, which a machine that crashed has left behind.
func (ms *members) hold(ctx context.Context, login pds.Login, tunnel *ingress.Tunnel) {
	app := appOf(login.Handle.String())
	ms.mu.Lock()
	earlier := ms.tunnels[app]
	ms.tunnels[app] = tunnel
	ms.mu.Unlock()
	if earlier != nil {
		earlier.Close()
	}
	// An invitation that ended just now has not found this tunnel.
	if ms.invitations.Current(login.Handle, login.Invitation) {
		ms.changed()
		select {
		case <-tunnel.Done():
		case <-ctx.Done():
		}
	}
	tunnel.Close()
	ms.mu.Lock()
	if ms.tunnels[app] == tunnel {
		delete(ms.tunnels, app)
	}
	ms.mu.Unlock()
	ms.changed()
}

// serveTunnel returns when the tunnel has ended, which it also does with serving.
func (m *Market) serveTunnel(serving context.Context, w http.ResponseWriter, r *http.Request) error {
	handle, password, _ := r.BasicAuth()
	server := m.pdses[Alice]
	if strings.HasSuffix(handle, "."+handles(Bob)) {
		server = m.pdses[Bob]
	}
	login, err := server.LogIn(r.Context(), handle, password)
	if refusal.As(err) != nil || err == nil && login.Invitation == "" {
		return refusal.Named(http.StatusUnauthorized, "AuthenticationRequired", "the invitation was replaced or withdrawn: ask for a new one, or run `berth market leave`")
	} else if err != nil {
		return err
	}
	key, err := link.ParseKey(r.Header.Get(linkKeyHeader))
	if err != nil {
		return xrpc.Invalid("%s: %v", linkKeyHeader, err)
	}
	if err := m.members.invitations.SetLinkKey(r.Context(), login.Handle, login.Invitation, key.String()); err != nil {
		return err
	}
	tunnel, err := ingress.AcceptTunnel(w, r, m.URL(appOf(login.Handle.String())))
	if err != nil {
		return err
	}
	defer context.AfterFunc(serving, tunnel.Close)()
	m.members.hold(r.Context(), login, tunnel)
	return nil
}

// Invite is Account with a password for another machine. It ends the account's earlier invitation.
func (m *Market) Invite(ctx context.Context, pds, name string) (Account, error) {
	account, err := m.Account(ctx, pds, name)
	if err != nil {
		return Account{}, err
	}
	handle := syntax.Handle(account.Handle)
	if account.Password, err = m.pdses[pds].Invite(ctx, handle); err != nil {
		return Account{}, err
	}
	m.members.disconnect(handle)
	return account, nil
}

// KeepInvitations ends those of all other handles, with their sessions and tunnels.
func (m *Market) KeepInvitations(ctx context.Context, keep []string) error {
	for _, handle := range m.members.invitations.Handles() {
		if !slices.Contains(keep, handle.String()) {
			if err := m.members.invitations.Delete(ctx, handle); err != nil {
				return err
			}
			m.members.disconnect(handle)
		}
	}
	return nil
}

// Connected reports whether a member's tunnel is open.
func (m *Market) Connected(app string) bool { return m.members.tunnel(app) != nil }

// HasMember reports whether a link key is that of a machine whose invitation holds.
func (m *Market) HasMember(key link.Key) bool { return m.members.invitations.HasLinkKey(key.String()) }

// Membership is what an invited machine knows of its market.
type Membership struct {
	// Dispatcher is that service's origin. Address is the HOST:PORT that serves it, or is empty if DNS knows.
	Dispatcher, Address string
	// CABundle is trusted beside the system's certificates.
	CABundle         string
	Handle, Password string
	// LinkKey is this machine's. The market's machine relays for it and for its guests.
	LinkKey link.Key
}

// Join returns the site of a member, on the member's own machine.
func Join(ctx context.Context, member Membership, log *slog.Logger) (*ingress.Site, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, member.Dispatcher+tunnelPath, nil)
	if err != nil || request.URL.Scheme != "https" {
		return nil, fmt.Errorf("the dispatcher %.100q is not an https origin", member.Dispatcher)
	}
	request.SetBasicAuth(member.Handle, member.Password)
	request.Header.Set(linkKeyHeader, member.LinkKey.String())
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("read the system's certificates: %w", err)
	}
	if !roots.AppendCertsFromPEM([]byte(member.CABundle)) {
		return nil, errors.New("the market's CA bundle holds no certificate in PEM")
	}
	host := request.URL.Hostname()
	return ingress.Tunnelled(ctx, ingress.TunnelRequest{
		Request: request, Address: cmp.Or(member.Address, net.JoinHostPort(host, cmp.Or(request.URL.Port(), "443"))),
		Dialer: tls.Dialer{NetDialer: &net.Dialer{Control: tcpmss.Control}, Config: &tls.Config{ServerName: host, RootCAs: roots, MinVersion: tls.VersionTLS12}},
	}, log)
}
