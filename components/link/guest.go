package link

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/berth/berth/internal/duplex"
)

// What a guest, its bidder and its requester agree on.
const (
	// SSHService is the service that leads to a guest's sshd.
	SSHService = "ssh"
	// GrantFile is where a bidder puts the result of Sponsor in a guest, with mode 0600.
	GrantFile = "/etc/berth/link.json"
	// TicketFile is where a guest writes its ticket, once that works.
	TicketFile = "/run/guest-fqdn"
	// guestProgram is where the guest has Berth's binary. It is run as `berth link guest`.
	guestProgram = "/usr/local/bin/berth"
	// GuestRelayHost is the name under which a bidder that is its guests' relay lets them reach its link's port by TCP.
	GuestRelayHost = "link.berth.internal"
	// PrivateFile is in a guest whose bidder expects that other machines cannot reach its link.
	PrivateFile = "/etc/berth/link.private"
	// GuestHasLink is a shell condition. It holds in a guest whose sshd a requester can reach through a link.
	GuestHasLink = "[ -e " + GrantFile + " ] && [ -x " + guestProgram + " ] && [ ! -e " + PrivateFile + " ]"
	// GuestCommand is the shell command that then puts the link in front of sshd, until the guest stops.
	GuestCommand = "systemd-run --no-block --unit=berth-link -p Restart=always -p RestartSec=1 " + guestProgram + " link guest"

	grantVersion = 1
)

// A grant is a guest's identity and its right to a place at a relay.
type grant struct {
	Version int    `json:"version"`
	Seed    []byte `json:"seed"`
	Pass    []byte `json:"pass"`
	// Ticket is what the guest announces. If Port is not 0, it finds the ticket's relay there on GuestRelayHost.
	Ticket Ticket `json:"ticket"`
	Port   uint16 `json:"port,omitempty"`
}

// Sponsor returns the contents of a new guest's GrantFile, which are secret and good until a time.
// The guest gets a place at this node's relay. If this node has none, it is the guest's relay itself: then the guest's
// fence must be open to Port on the host's loopback, and its DNS must answer GuestRelayHost.
func (n *Node) Sponsor(until time.Time) ([]byte, error) { return n.SponsorAt(nil, until) }

// SponsorAt is Sponsor for a place at another relay that serves this node, unless that is nil.
func (n *Node) SponsorAt(relay *Peer, until time.Time) ([]byte, error) {
	_, key, _ := ed25519.GenerateKey(nil) // the default source never fails
	g := grant{Version: grantVersion, Seed: key.Seed(), Pass: n.Pass(keyOf(key), until)}
	g.Ticket = Ticket{Peer: Peer{Key: keyOf(key)}, Relay: cmp.Or(relay, n.options.Relay)}
	if g.Ticket.Relay == nil {
		if n.relay == nil || n.Port() == 0 {
			return nil, errors.New("give a guest access to a relay: this appliance neither uses a relay nor runs one")
		}
		g.Ticket.Relay, g.Port = new(n.Ticket().Peer), n.Port()
	}
	return json.Marshal(g)
}

func readGrant(file []byte) (g grant, err error) {
	err = json.Unmarshal(file, &g)
	switch {
	case g.Version > grantVersion:
		return g, fmt.Errorf("the guest's link file has format %d and this Berth knows formats up to %d: use the bidder's Berth", g.Version, grantVersion)
	case err != nil || len(g.Seed) != ed25519.SeedSize || len(g.Pass) != passSize || g.Ticket.Relay == nil:
		return g, errors.New("the guest's link file is damaged: it must stay as the bidder wrote it")
	}
	return g, nil
}

// relay returns the grant's relay as the guest reaches it.
func (g grant) relay(ctx context.Context) (Peer, error) {
	relay := *g.Ticket.Relay
	if g.Port != 0 {
		found, err := net.DefaultResolver.LookupNetIP(ctx, "ip4", GuestRelayHost)
		if err != nil {
			return relay, fmt.Errorf("find the bidder's relay: %w", err)
		}
		relay.Addrs = []netip.AddrPort{netip.AddrPortFrom(found[0].Unmap(), g.Port)}
	}
	return relay, nil
}

// FromGuest returns a ticket as a guest must dial it. If the guest's own bidder is the ticket's node or its relay,
// the fence leaves only one way there. file is the guest's GrantFile.
func FromGuest(ctx context.Context, file []byte, ticket Ticket) (Ticket, error) {
	g, err := readGrant(file)
	if err != nil {
		return ticket, err
	}
	relay, err := g.relay(ctx)
	switch {
	case err != nil || g.Port == 0:
	case relay.Key == ticket.Key:
		ticket.Peer = relay
	case ticket.Relay != nil && relay.Key == ticket.Relay.Key:
		ticket.Relay = &relay
	}
	return ticket, err
}

// Announce writes a guest's ticket where its bidder looks for it.
func Announce(file string, ticket Ticket) error {
	// The bidder takes the first line that it sees as final, so it must never see a part of one.
	if err := os.WriteFile(file+".new", []byte(ticket.String()+"\n"), 0o644); err != nil {
		return err
	}
	return os.Rename(file+".new", file)
}

// ServeGuest passes each stream of SSHService on to a TCP address, until ctx ends. file is what Sponsor returned.
// announce is called once the guest's ticket works.
func ServeGuest(ctx context.Context, file []byte, target string, announce func(Ticket) error, log *slog.Logger) error {
	g, err := readGrant(file)
	if err != nil {
		return err
	}
	relay, err := g.relay(ctx)
	if err != nil {
		return err
	}
	node, err := Open(Options{Key: ed25519.NewKeyFromSeed(g.Seed), Relay: &relay, Log: log, Sponsored: true})
	if err != nil {
		return err
	}
	node.ShowPass(g.Pass)
	defer node.Close()
	streams, _ := node.Listen(SSHService) // the node is new
	defer context.AfterFunc(ctx, func() { _ = streams.Close() })()
	if err := node.Reachable(ctx); err != nil {
		return err
	}
	if err := announce(g.Ticket); err != nil {
		return err
	}
	for {
		conn, err := streams.Accept()
		if err != nil {
			return nil // only the end of ctx closes it
		}
		go func() {
			local, err := new(net.Dialer).DialContext(ctx, "tcp", target)
			if err != nil {
				node.options.Log.Warn("cannot connect to the local port that the link forwards to", "err", err)
				_ = conn.Close()
				return
			}
			duplex.Join(conn, local)
		}()
	}
}
