package atproto

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/bluesky-social/indigo/atproto/atclient"
	"github.com/bluesky-social/indigo/atproto/atdata"
	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/bluesky-social/indigo/atproto/repo"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/berth/berth/internal/bounded"
	"github.com/berth/berth/internal/refusal"
)

// Access is what the operator has configured of a network.
type Access struct {
	// PLCURL is the directory of did:plc. Empty means the public one.
	PLCURL string
	// Origins are dialled even if they are not public.
	Origins []string
	// Hosts maps a name with all its subdomains, or a name:port, to the address:port that serves it.
	Hosts map[string]string
	// CABundle holds certificates in PEM that are trusted beside the system's.
	CABundle string
}

// Network reads identities and public records. It is safe for concurrent use.
type Network struct {
	// HTTP is the guarded client. It may be used for any address that a peer announces.
	HTTP *http.Client

	transport *http.Transport
	directory identity.Directory
	limits    *Limits
	// bindings has the URIs of the key bindings that were found. They are kept as long as DID documents are.
	bindings *cache.LRUExpireCache
	hosts    map[string]string
}

// NewNetwork dials nothing.
func NewNetwork(access Access) (*Network, error) {
	transport, err := newTransport(access)
	if err != nil {
		return nil, err
	}
	n := &Network{transport: transport, limits: NewLimits(), bindings: cache.NewLRUExpireCache(1024)}
	n.HTTP = &http.Client{Transport: withinLimits{bounded.Transport{RoundTripper: transport, Max: MaxBody}, n}, Timeout: callTimeout, CheckRedirect: checkRedirect}
	n.hosts = access.Hosts
	// The market goes by DIDs, so a peer's handle is never looked up.
	base := &identity.BaseDirectory{PLCURL: strings.TrimSuffix(access.PLCURL, "/"), HTTPClient: *n.HTTP, SkipHandleVerification: true}
	base.HTTPClient.Transport = tombstones{base.HTTPClient.Transport}
	n.directory = directory{Directory: base, found: cache.NewLRUExpireCache(1024)}
	return n, nil
}

// Close ends the idle connections.
func (n *Network) Close() { n.transport.CloseIdleConnections() }

// Settled reports whether the outcome of a read is one that asking again would not change.
func Settled(err error) bool {
	return err == nil || errors.Is(err, ErrNotFound) || errors.Is(err, ErrInvalid)
}

// Final reports whether an error of this side is one that trying again would not change.
func Final(err error) bool { return Settled(err) || refusal.As(err) != nil }

// answerIn returns the status and name of a peer's XRPC error or of our own refusal. A peer's error is never a refusal.
func answerIn(err error) (status int, name string) {
	if own := refusal.As(err); own != nil {
		return own.Status, own.Name
	} else if answer, ok := errors.AsType[*atclient.APIError](err); ok {
		return answer.StatusCode, answer.Name
	} else if HeldBack(err) != nil {
		return http.StatusTooManyRequests, "RateLimitExceeded"
	}
	return 0, ""
}

// Status returns the HTTP status of an XRPC error, or 0 if err is none.
func Status(err error) int {
	status, _ := answerIn(err)
	return status
}

// ErrorName returns the name of an XRPC error, such as RecordNotFound.
func ErrorName(err error) string {
	_, name := answerIn(err)
	return name
}

// Refused reports whether a peer's answer is one that repeating the call would not change.
func Refused(err error) bool {
	status := Status(err)
	return status/100 == 4 && !slices.Contains([]int{http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests}, status)
}

// Now returns the time as records carry it.
func Now() string { return Timestamp(time.Now()) }

// Timestamp returns a time as records carry it.
func Timestamp(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000Z") }

// ParseTime reads a record's time. The zero time means that there is none.
func ParseTime(text string) time.Time {
	t, _ := time.Parse(time.RFC3339Nano, text)
	return t
}

// WebDID returns the did:web of an https origin or of a host.
func WebDID(origin string) string {
	return "did:web:" + strings.ReplaceAll(strings.TrimPrefix(origin, "https://"), ":", "%3A")
}

// Identity returns the DID document of a handle or a DID.
func (n *Network) Identity(ctx context.Context, name string) (*identity.Identity, error) {
	id, err := syntax.ParseAtIdentifier(name)
	if err != nil {
		return nil, Invalid("%.100q is neither a handle nor a DID", name)
	}
	found, err := n.directory.Lookup(ctx, id)
	if errors.Is(err, identity.ErrDIDNotFound) {
		err = fmt.Errorf("%w: %w", ErrNotFound, err)
	}
	if err != nil {
		return nil, fmt.Errorf("resolve %s: %w", name, err)
	}
	return found, nil
}

// Server returns a client for the XRPC server at an origin.
func (n *Network) Server(origin string) *atclient.APIClient {
	return &atclient.APIClient{Client: n.HTTP, Host: strings.TrimSuffix(origin, "/"), Headers: http.Header{"User-Agent": {"berth"}}}
}

func (n *Network) pds(ctx context.Context, did string) (*atclient.APIClient, error) {
	owner, err := n.Identity(ctx, did)
	if err != nil {
		return nil, err
	}
	if _, err := ParseOrigin(owner.PDSEndpoint()); err != nil {
		return nil, Invalid("the DID document of %s names no PDS", did)
	}
	return n.Server(owner.PDSEndpoint()), nil
}

// Read fetches a record from its author's PDS, and decodes it into a struct unless that is nil.
func (n *Network) Read(ctx context.Context, uri URI, into any) (Record, error) {
	if err := uri.Check(); err != nil {
		return Record{}, err
	}
	pds, err := n.pds(ctx, uri.Repo())
	if err != nil {
		return Record{}, err
	}
	return read(ctx, pds, uri, into)
}

func read(ctx context.Context, pds *atclient.APIClient, uri URI, into any) (record Record, err error) {
	err = pds.Get(ctx, "com.atproto.repo.getRecord", map[string]any{"repo": uri.Repo(), "collection": uri.Collection(), "rkey": uri.Key()}, &record)
	switch record.URI = uri; {
	case ErrorName(err) == "RecordNotFound":
		err = ErrNotFound
	case errors.As(err, new(*http.MaxBytesError)):
		err = Invalid("it is larger than %d bytes", MaxBody)
	case err == nil && record.Value.Type() != uri.Collection():
		err = Invalid("its $type is %.100q", record.Value.Type())
	case err == nil && into != nil:
		err = record.Value.Decode(into)
	}
	if err != nil {
		return Record{}, fmt.Errorf("read %s: %w", uri, err)
	}
	return record, nil
}

// Fetch reads the version of a record that a reference into a collection names.
func (n *Network) Fetch(ctx context.Context, ref Ref, collection string, into any) (Record, error) {
	if err := ref.Check(collection); err != nil {
		return Record{}, err
	}
	record, err := n.Read(ctx, ref.URI, into)
	if err != nil {
		return Record{}, err
	}
	// Only the hash pins a record without signatures. With them, an older PDS has a hash of its own making.
	if _, signed := record.Value["signatures"]; !signed {
		sum, err := record.Value.CID()
		if err != nil {
			return Record{}, err
		}
		record.CID = sum.String()
	}
	if record.CID != ref.CID {
		return Record{}, Invalid("%s is not the version %s", ref.URI, ref.CID)
	}
	return record, nil
}

// FetchSigned is Fetch and then Verify.
func (n *Network) FetchSigned(ctx context.Context, ref Ref, collection string, into any) (Record, error) {
	record, err := n.Fetch(ctx, ref, collection, into)
	if err != nil {
		return Record{}, err
	}
	return record, n.Verify(ctx, record)
}

// ReadProven reads a record with the proof that its author's signed commit holds it.
func (n *Network) ReadProven(ctx context.Context, uri URI, into any) error {
	// A server may answer a missing record with a proof of its absence, which indigo cannot tell from a damaged one.
	if _, err := n.Read(ctx, uri, nil); err != nil {
		return err
	}
	owner, err := n.Identity(ctx, uri.Repo())
	if err != nil {
		return err
	}
	request := atclient.NewAPIRequest(http.MethodGet, "com.atproto.sync.getRecord", nil)
	request.QueryParams = map[string][]string{"did": {uri.Repo()}, "collection": {uri.Collection()}, "rkey": {uri.Key()}}
	response, err := n.Server(owner.PDSEndpoint()).Do(ctx, request)
	if err != nil {
		return fmt.Errorf("read the proof of %s: %w", uri, err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("read the proof of %s: its PDS answered %s", uri, response.Status)
	}
	commit, tree, err := repo.LoadRepoFromCAR(ctx, response.Body)
	if err != nil {
		return fmt.Errorf("read the proof of %s: %w", uri, err)
	}
	key, err := owner.PublicKey()
	if err != nil || commit.DID != uri.Repo() || commit.VerifySignature(key) != nil {
		return Invalid("the proof of %s is not signed by its author", uri)
	}
	block, _, err := tree.GetRecordBytes(ctx, syntax.NSID(uri.Collection()), syntax.RecordKey(uri.Key()))
	if err != nil {
		return Invalid("the proof does not hold %s: %w", uri, err)
	}
	value, err := atdata.UnmarshalCBOR(block)
	if err != nil {
		return Invalid("%w", err)
	}
	return Value(value).Decode(into)
}

// List returns the records of a collection, up to about a limit.
func (n *Network) List(ctx context.Context, did, collection string, limit int) (all []Record, err error) {
	pds, err := n.pds(ctx, did)
	if err != nil {
		return nil, err
	}
	const pageSize = 100
	query := map[string]any{"repo": did, "collection": collection, "limit": pageSize}
	for range (limit + pageSize - 1) / pageSize {
		var page struct {
			Cursor  string
			Records []Record
		}
		if err := pds.Get(ctx, "com.atproto.repo.listRecords", query, &page); err != nil {
			return nil, fmt.Errorf("list %s of %s: %w", collection, did, err)
		}
		all = append(all, page.Records...)
		if query["cursor"] = page.Cursor; page.Cursor == "" || len(page.Records) < pageSize {
			break
		}
	}
	return all, nil
}

// WithoutURL returns why a request failed, for a message in which its query or its ticket would crowd that out.
func WithoutURL(err error) error {
	if request, ok := errors.AsType[*url.Error](err); ok {
		return request.Err
	}
	return err
}

// KeepsNoList reports whether an error of ReposWith says that the server does not list accounts by collection, as a PDS does not.
func KeepsNoList(err error) bool { return Refused(err) || Status(err) == http.StatusNotImplemented }

// ReposWith asks a relay for up to 1,000 accounts that have records in a collection.
func (n *Network) ReposWith(ctx context.Context, relay, collection string) (dids []string, err error) {
	var page struct{ Repos []struct{ DID string } }
	if err := n.Server(relay).Get(ctx, "com.atproto.sync.listReposByCollection", map[string]any{"collection": collection, "limit": 1000}, &page); err != nil {
		return nil, fmt.Errorf("ask %s for accounts: %w", relay, WithoutURL(err))
	}
	for _, found := range page.Repos {
		dids = append(dids, found.DID)
	}
	return dids, nil
}
