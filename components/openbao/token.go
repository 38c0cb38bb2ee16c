package openbao

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	bao "github.com/openbao/openbao/api/v2"

	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/bounded"
	"github.com/berth/berth/internal/sleep"
)

// A tokenKeeper renews a client's token, and knows whether that can go on for ever.
type tokenKeeper struct {
	Options
	client *bao.Client
	alert  atomic.Pointer[string]
}

// tokenFacts are what the server says of a token. Its times are in seconds.
type tokenFacts struct {
	TTL            int64  `json:"ttl"`
	Renewable      bool   `json:"renewable"`
	Period         int64  `json:"period"`
	Role           string `json:"role"`
	CreationTime   int64  `json:"creation_time"`
	CreationTTL    int64  `json:"creation_ttl"`
	ExplicitMaxTTL int64  `json:"explicit_max_ttl"`
}

func (k *tokenKeeper) load() error {
	token, err := bounded.File(k.TokenFile)
	if err != nil {
		return fmt.Errorf("read vault.openbao.tokenFile: %w", err)
	}
	k.client.SetToken(strings.TrimSpace(string(token)))
	return nil
}

func (k *tokenKeeper) keep(ctx context.Context) {
	for failing, warned := false, false; ; {
		left, end, err := k.renew(ctx)
		wait, alert := time.Minute, ""
		if left > 0 {
			wait = min(left/3, wait)
		}
		switch {
		case ctx.Err() != nil:
			return
		case err != nil:
			if wait = 2 * time.Second; !errors.Is(err, vault.ErrSealed) {
				alert = fmt.Sprintf("the OpenBao token is not being renewed: %v", err)
			}
			if !failing {
				k.Log.Warn("cannot renew the OpenBao token", "err", err)
			}
		case end != "":
			alert = fmt.Sprintf("the OpenBao token cannot be renewed past %s, and no cluster starts without it: "+
				"put one from `bao token create -orphan -period=768h -policy=POLICY` into %s", end, k.TokenFile)
			if !warned {
				k.Log.Warn("the OpenBao token cannot be renewed indefinitely: replace it with a periodic one", "until", end)
			}
		}
		failing, warned = err != nil, end != ""
		if k.alert.Store(&alert); !sleep.For(ctx, wait) {
			return
		}
	}
}

// renew extends the token if it can be extended. left is zero for one that never expires, and end is empty for one that need not.
func (k *tokenKeeper) renew(ctx context.Context) (left time.Duration, end string, err error) {
	if err := k.load(); err != nil {
		return 0, "", err
	}
	secret, err := k.client.Auth().Token().LookupSelfWithContext(ctx)
	if err != nil {
		return 0, "", k.explain("look up the token", err)
	} else if secret == nil {
		return 0, "", errors.New("look up the token: the answer is empty")
	}
	var token tokenFacts
	text, _ := json.Marshal(secret.Data) // it came from JSON
	if err := json.Unmarshal(text, &token); err != nil {
		return 0, "", fmt.Errorf("look up the token: %w", err)
	}
	left = time.Duration(token.TTL) * time.Second
	if token.Renewable {
		// One second more than usual tells a periodic token, which gets its period whatever is asked for.
		if secret, err = k.client.Auth().Token().RenewSelfWithContext(ctx, int(token.CreationTTL)+1); err == nil {
			left, err = secret.TokenTTL()
		}
		if err != nil {
			return 0, "", k.explain("renew the token", err)
		}
	}
	return left, token.end(left), nil
}

// end says when a token expires in spite of renewals. left is its life after the last one.
func (t tokenFacts) end(left time.Duration) string {
	date := func(at time.Time) string { return at.UTC().Format("2006-01-02 15:04 MST") }
	created, usual := time.Unix(t.CreationTime, 0), time.Duration(t.CreationTTL)*time.Second
	// The look-up does not show a period that comes from a role.
	periodic := t.Period > 0 || t.Role != "" && left == usual
	switch {
	case t.CreationTTL == 0, t.Renewable && periodic && t.ExplicitMaxTTL == 0:
		return ""
	case !t.Renewable, !periodic && left <= usual:
		return date(time.Now().Add(left))
	case t.ExplicitMaxTTL > 0:
		return date(created.Add(time.Duration(t.ExplicitMaxTTL) * time.Second))
	}
	return "the server's maximum TTL, by default 32 days after " + date(created)
}
