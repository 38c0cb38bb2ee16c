package trust

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// The collections that say who trusts whom.
const (
	VouchNSID       = "sh.tangled.graph.vouch"
	EndorsementNSID = "link.ident.endorsement"
	AssociationNSID = "com.publicdomainrelay.temp.market.association"
	FollowNSID      = "app.bsky.graph.follow"
)

// AgentOf and a DID are how an agent's DID document names its operator.
const AgentOf = "https://ident.link/agent-of/"

// The bounds of one decision.
const (
	maxDepth   = 100
	maxLookups = 256
	maxListed  = 10000
)

var errTooLarge = fmt.Errorf("the chain of operators is deeper than %d or takes more than %d look-ups", maxDepth, maxLookups)

type vouch struct {
	Kind      string `json:"kind"`
	CreatedAt string `json:"createdAt"`
}

// Vouch makes the session's account vouch for a DID.
func Vouch(ctx context.Context, session *atproto.Session, did string) error {
	if _, err := syntax.ParseDID(did); err != nil {
		return atproto.Invalid("%.100q is not a DID", did)
	}
	var found vouch
	if _, err := session.Own(ctx, VouchNSID, did, &found); found.Kind == "vouch" || !atproto.Settled(err) {
		return err
	}
	_, err := session.Put(ctx, VouchNSID, did, vouch{Kind: "vouch", CreatedAt: atproto.Now()})
	return err
}

// Vouched returns the DIDs that an account vouches for.
func Vouched(ctx context.Context, network *atproto.Network, did string) (dids []string, err error) {
	records, err := network.List(ctx, did, VouchNSID, maxListed)
	for _, record := range records {
		if kind, _ := record.Value["kind"].(string); kind != "denounce" {
			dids = append(dids, record.URI.Key())
		}
	}
	slices.Sort(dids)
	return dids, err
}

// A graph reads who operates and who vouches for whom, within the bounds of one decision.
type graph struct {
	*atproto.Network
	lookups int
}

func (g *graph) spend() error {
	if g.lookups++; g.lookups > maxLookups {
		return errTooLarge
	}
	return nil
}

// Line returns a DID and then its operators at every level.
func Line(ctx context.Context, network *atproto.Network, did string) ([]string, error) {
	line, _, err := (&graph{Network: network}).line(ctx, did)
	return line, err
}

// line also returns the roots, which are those in the line that have no operator.
func (g *graph) line(ctx context.Context, did string) (line, roots []string, err error) {
	line, depth := []string{did}, map[string]int{did: 0}
	for i := 0; i < len(line); i++ {
		operators, err := g.operators(ctx, line[i])
		if err != nil {
			return nil, nil, err
		}
		if len(operators) == 0 {
			roots = append(roots, line[i])
		}
		for _, operator := range operators {
			if _, seen := depth[operator]; seen {
				continue
			}
			if depth[operator] = depth[line[i]] + 1; depth[operator] > maxDepth {
				return nil, nil, errTooLarge
			}
			line = append(line, operator)
		}
	}
	return line, roots, nil
}

func (g *graph) operators(ctx context.Context, agent string) (operators []string, err error) {
	found, err := g.Identity(ctx, agent)
	if err != nil {
		return nil, err
	}
	for _, alias := range found.AlsoKnownAs {
		operator, ok := strings.CutPrefix(alias, AgentOf)
		if !ok {
			continue
		}
		if err := g.confirm(ctx, operator, agent); err == nil {
			operators = append(operators, operator)
		} else if !atproto.Settled(err) {
			return nil, err
		}
	}
	return operators, nil
}

// confirm returns nil if an operator's own repo says that an agent is its agent now.
func (g *graph) confirm(ctx context.Context, operator, agent string) error {
	if err := g.spend(); err != nil {
		return err
	}
	var endorsement struct{ Agent string }
	var association struct {
		Agent, ExpiresAt string
		Contract         atproto.Ref
	}
	if err := g.ReadProven(ctx, atproto.NewURI(operator, EndorsementNSID, agent), &endorsement); err != nil {
		return err
	}
	if err := g.ReadProven(ctx, atproto.NewURI(operator, AssociationNSID, agent), &association); err != nil {
		return err
	}
	scoped := association.Contract.URI != ""
	switch {
	case endorsement.Agent != agent || association.Agent != agent:
		return atproto.Invalid("the operator's records name another agent")
	case (scoped || association.ExpiresAt != "") && !atproto.ParseTime(association.ExpiresAt).After(time.Now()):
		return atproto.Invalid("the association has expired")
	case scoped:
		return g.running(ctx, association.Contract)
	}
	return nil
}

// running returns nil while neither party has ended the contract of an accept.
func (g *graph) running(ctx context.Context, ref atproto.Ref) error {
	var accept market.Accept
	if _, err := g.Fetch(ctx, ref, market.AcceptNSID, &accept); err != nil {
		return err
	}
	receipt := market.ReceiptURI(accept.Bid.URI.Repo(), ref)
	for nsid, author := range map[string]string{market.DeleteNSID: ref.URI.Repo(), market.TerminatedNSID: receipt.Repo()} {
		_, key := market.EventKeys(nsid, receipt)
		if _, err := g.Read(ctx, atproto.NewURI(author, market.EventNSID, key), nil); err == nil {
			return atproto.Invalid("the association's contract has ended")
		} else if !errors.Is(err, atproto.ErrNotFound) {
			return err
		}
	}
	return nil
}

// Agents returns the DIDs that an operator calls its agents. It does not check that they are.
func Agents(ctx context.Context, network *atproto.Network, operator string) (dids []string, err error) {
	records, err := network.List(ctx, operator, AssociationNSID, maxLookups)
	for _, record := range records {
		dids = append(dids, record.URI.Key())
	}
	return dids, err
}

func (g *graph) vouches(ctx context.Context, voucher, subject string) (bool, error) {
	if err := g.spend(); err != nil {
		return false, err
	}
	var found vouch
	_, err := g.Read(ctx, atproto.NewURI(voucher, VouchNSID, subject), &found)
	if err != nil && atproto.Settled(err) {
		return false, nil
	}
	return err == nil && found.Kind != "denounce", err
}

func (g *graph) follows(ctx context.Context, follower, subject string) (bool, error) {
	if err := g.spend(); err != nil {
		return false, err
	}
	records, err := g.List(ctx, follower, FollowNSID, maxListed)
	return slices.ContainsFunc(records, func(record atproto.Record) bool {
		followed, _ := record.Value["subject"].(string)
		return followed == subject
	}), err
}
