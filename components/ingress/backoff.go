package ingress

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/crypto/acme"

	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/retry"
)

// Let's Encrypt allows a name 5 failed validations an hour. It also counts those in a row, forgives one a day, and at
// 1,152 pauses the name until someone asks on its web site. So the pause after one doubles until it is a day.
const (
	firstPause             = 2 * time.Minute
	longestValidationPause = 24 * time.Hour
	// longestOtherPause follows the failures that are not counted there, such as an authority that is away.
	longestOtherPause = time.Hour

	// A name's failures are forgotten after a week without an order.
	backoffMemory = week
	maxBackoffs   = 1024
	backoffName   = "backoff+state"
	backoffFormat = 1
)

// failures are those of one name since its last certificate.
type failures struct {
	Validations int       `json:"validations"`
	Others      int       `json:"others"`
	At          time.Time `json:"at"`
	Until       time.Time `json:"until"`
	Cause       string    `json:"cause"`
}

func (f failures) Error() string {
	return fmt.Sprintf("%s; the next order waits until %s", f.Cause, f.Until.UTC().Format(time.RFC3339))
}

// after returns the failures with one more. validated says that the authority was asked to validate the name.
func (f failures) after(cause error, validated bool, now time.Time) failures {
	count, longest := &f.Others, longestOtherPause
	if validated {
		count, longest = &f.Validations, longestValidationPause
	}
	*count++
	pause := retry.Policy{First: firstPause, Max: longest}.Delay(*count)
	if refusal, ok := errors.AsType[*acme.Error](cause); ok {
		asked, _ := acme.RateLimit(refusal)
		pause = max(pause, min(asked, week))
	}
	f.At, f.Until, f.Cause = now, now.Add(pause), fmt.Sprintf("%.500s", cause)
	return f
}

// storedBackoff is the format in the vault.
type storedBackoff struct {
	Format int                 `json:"format"`
	Names  map[string]failures `json:"names"`
}

// A backoff paces the orders at one authority. It is kept in the vault, so that it outlives a site and the process.
type backoff struct {
	vault vault.Vault
	path  string
	log   *slog.Logger

	mu sync.Mutex
	// names is nil until the vault has been read.
	names map[string]failures
}

// permit returns a name's failures so far, or an error if it has to wait.
func (b *backoff) permit(ctx context.Context, host string, now time.Time) (failures, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.load(ctx); err != nil {
		return failures{}, err
	}
	past := b.names[host]
	// A failure that lies a day in the future was dated by a wrong clock.
	if now.Before(past.Until) && past.At.Sub(now) < longestValidationPause {
		return past, past
	}
	return past, nil
}

func (b *backoff) load(ctx context.Context) error {
	if b.names != nil {
		return nil
	}
	text, err := b.vault.Get(ctx, b.path)
	if err != nil && !errors.Is(err, vault.ErrNotFound) {
		return fmt.Errorf("read the failed certificate orders from the vault: %w", err)
	}
	var stored storedBackoff
	_ = json.Unmarshal(text, &stored) // a damaged record must not stop renewals
	if stored.Format > backoffFormat {
		return fmt.Errorf("%s in the vault has format %d and this Berth reads %d: run the newer Berth", b.path, stored.Format, backoffFormat)
	}
	b.names = map[string]failures{}
	maps.Copy(b.names, stored.Names)
	return nil
}

// record follows a permit. The zero value says that the name has its certificate.
func (b *backoff) record(ctx context.Context, host string, latest failures) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.names[host] = latest
	maps.DeleteFunc(b.names, func(_ string, f failures) bool { return time.Since(f.Until) > backoffMemory })
	if len(b.names) > maxBackoffs {
		delete(b.names, slices.MinFunc(slices.Collect(maps.Keys(b.names)), func(x, y string) int { return b.names[x].Until.Compare(b.names[y].Until) }))
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), storeTimeout)
	defer cancel()
	text, _ := json.Marshal(storedBackoff{backoffFormat, b.names}) // nothing in it can fail
	if err := b.vault.Put(ctx, b.path, text); err != nil {
		b.log.Warn("cannot store a failed certificate order; after a restart the next one may come too early", "name", host, "err", err)
	}
}
