// Package trust decides whom a party trades with, from vouches, agents and follows. Nothing but DID documents is
// cached, so a vouch counts, and stops counting, with the next decision.
package trust

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/berth/berth/components/atproto"
)

// ErrDenied marks a policy's verdict. Any other error is the lack of one, and denies for now.
var ErrDenied = errors.New("denied by policy")

// Policy is a built-in check. The zero value trades with those who are vouched for.
type Policy struct {
	Name string
	Args map[string]string
}

// Deal is what a policy decides on.
type Deal struct {
	Self, Peer string
	CPUs       int64
	// Payload is the NSID of the bid's payload.
	Payload string
	// InPerson is true if trust in the peer's operators does not pass to the peer, unless they are ours too.
	InPerson bool
}

func (p Policy) name() string {
	return strings.TrimPrefix(strings.TrimPrefix(cmp.Or(p.Name, "tangled-vouch"), "bidder-"), "requester-")
}

// GoesByVouches reports whether a vouch is what the policy asks for.
func (p Policy) GoesByVouches() bool { return p.name() == "tangled-vouch" }

// Check returns nil if the policy allows a deal.
func (p Policy) Check(ctx context.Context, network *atproto.Network, deal Deal) error {
	name := p.name()
	why, err := p.objection(ctx, &graph{Network: network}, name, deal)
	switch {
	case err != nil && (atproto.Settled(err) || errors.Is(err, errTooLarge)):
		return fmt.Errorf("%w %.40s: %s", ErrDenied, name, err.Error())
	case err != nil:
		return fmt.Errorf("cannot evaluate the policy %s: %w", name, err)
	case why != "":
		return fmt.Errorf("%w %.40s: %s", ErrDenied, name, why)
	}
	return nil
}

// objection returns why the policy denies a deal, or "" if it allows it.
func (p Policy) objection(ctx context.Context, g *graph, name string, deal Deal) (string, error) {
	switch name {
	case "open":
		return "", nil
	case "under-4-cpus":
		most, err := strconv.ParseInt(cmp.Or(p.Args["maxCpus"], "4"), 10, 64)
		if err != nil {
			return "its argument maxCpus is not a number", nil //nolint:nilerr // that is the verdict
		}
		return unless(deal.CPUs <= most, "%d CPUs are more than %d", deal.CPUs, most), nil
	case "bid-payload":
		// The list comes with commas or as JSON.
		allowed := strings.FieldsFunc(p.Args["allowedPayloadNsids"], func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`,[]"`, r) })
		return unless(slices.Contains(allowed, deal.Payload), "%s is not in allowedPayloadNsids", deal.Payload), nil
	case "tangled-vouch", "only-me", "mutuals":
		return g.objection(ctx, name, deal)
	}
	return "there is no such policy", nil
}

func (g *graph) objection(ctx context.Context, name string, deal Deal) (string, error) {
	ours, ourRoots, err := g.line(ctx, deal.Self)
	if err != nil {
		return "", err
	}
	theirs, theirRoots, err := g.line(ctx, deal.Peer)
	if err != nil {
		return "", err
	}
	if deal.InPerson && !overlap(ours, theirs) {
		theirs, theirRoots = []string{deal.Peer}, []string{deal.Peer}
	}
	switch name {
	case "only-me":
		return unless(overlap(ourRoots, theirRoots), "%s has another operator than %s", deal.Peer, deal.Self), nil
	case "mutuals":
		ok, err := anyPair(ourRoots, theirRoots, func(a, b string) (bool, error) {
			if ok, err := g.follows(ctx, a, b); !ok {
				return false, err
			}
			return g.follows(ctx, b, a)
		})
		return unless(ok, "the operators of %s and %s do not follow each other", deal.Self, deal.Peer), err
	}
	ok, err := anyPair(ours, theirs, func(a, b string) (bool, error) { return g.vouches(ctx, a, b) })
	return unless(ok, "%s has no vouch for %s", deal.Self, deal.Peer), err
}

func overlap(ours, theirs []string) bool {
	return slices.ContainsFunc(ours, func(did string) bool { return slices.Contains(theirs, did) })
}

// anyPair reports whether two lists share a DID, or hold a pair that is related.
func anyPair(ours, theirs []string, related func(ours, theirs string) (bool, error)) (bool, error) {
	if overlap(ours, theirs) {
		return true, nil
	}
	for _, a := range ours {
		for _, b := range theirs {
			if ok, err := related(a, b); ok || err != nil {
				return ok, err
			}
		}
	}
	return false, nil
}

func unless(ok bool, format string, args ...any) string {
	if ok {
		return ""
	}
	return fmt.Sprintf(format, args...)
}
