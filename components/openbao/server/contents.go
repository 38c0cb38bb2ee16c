//go:build linux

package server

import (
	"context"
	"encoding/json"
	"net/url"
	"strconv"
	"strings"
	"time"

	bao "github.com/openbao/openbao/api/v2"
)

// contents are all that the secrets engine holds.
type contents struct {
	config  json.RawMessage
	secrets map[string]secret
}

type secret struct {
	settings
	CurrentVersion int                 `json:"current_version"`
	Versions       map[string]*version `json:"versions"`
}

type settings struct {
	MaxVersions        int               `json:"max_versions"`
	CASRequired        bool              `json:"cas_required"`
	DeleteVersionAfter string            `json:"delete_version_after"`
	CustomMetadata     map[string]string `json:"custom_metadata"`
}

type version struct {
	DeletionTime string `json:"deletion_time"`
	Destroyed    bool   `json:"destroyed"`

	data json.RawMessage
}

func (v *version) deleted() bool {
	at, err := time.Parse(time.RFC3339Nano, v.DeletionTime)
	return err == nil && at.Before(time.Now())
}

type versionList struct {
	Versions []int `json:"versions"`
}

// get decodes the data of an answer.
func get(ctx context.Context, client *bao.Client, path string, query url.Values, into any) error {
	answer, err := client.Logical().ReadRawWithDataWithContext(ctx, Mount+path, query)
	if answer != nil {
		defer answer.Body.Close()
	}
	if err != nil {
		return err
	}
	return answer.DecodeJSON(&struct{ Data any }{into})
}

func put(ctx context.Context, client *bao.Client, path string, body any) error {
	text, err := json.Marshal(body)
	if err == nil {
		_, err = client.Logical().WriteBytesWithContext(ctx, Mount+path, text)
	}
	return err
}

// readContents undeletes versions to read them, so it is for a scratch table only.
func readContents(ctx context.Context, client *bao.Client) (contents, error) {
	c := contents{secrets: map[string]secret{}}
	if err := get(ctx, client, "/config", nil, &c.config); err != nil {
		return c, err
	}
	for keys := []string{""}; len(keys) > 0; keys = keys[1:] {
		var err error
		if key := keys[0]; key == "" || strings.HasSuffix(key, "/") {
			var names []string
			names, err = list(ctx, client, key)
			for _, name := range names {
				keys = append(keys, key+name)
			}
		} else {
			c.secrets[key], err = readSecret(ctx, client, key)
		}
		if err != nil {
			return c, err
		}
	}
	return c, nil
}

func readSecret(ctx context.Context, client *bao.Client, key string) (found secret, err error) {
	if err := get(ctx, client, "/metadata/"+key, nil, &found); err != nil {
		return found, err
	}
	for text, v := range found.Versions {
		if v.Destroyed {
			continue
		}
		if number, _ := strconv.Atoi(text); v.DeletionTime != "" {
			if err := put(ctx, client, "/undelete/"+key, versionList{[]int{number}}); err != nil {
				return found, err
			}
		}
		if err := get(ctx, client, "/data/"+key, url.Values{"version": {text}}, &struct{ Data *json.RawMessage }{&v.data}); err != nil {
			return found, err
		}
	}
	return found, nil
}

func (c contents) write(ctx context.Context, client *bao.Client) error {
	if err := put(ctx, client, "/config", c.config); err != nil {
		return err
	}
	for key, s := range c.secrets {
		if err := s.write(ctx, client, key); err != nil {
			return err
		}
	}
	return nil
}

// write keeps the versions' numbers, since an ExternalSecret may name one. An empty version stands in for each that is gone.
func (s secret) write(ctx context.Context, client *bao.Client, key string) error {
	type options struct {
		CAS int `json:"cas"`
	}
	type request struct {
		Data    json.RawMessage `json:"data"`
		Options options         `json:"options"`
	}
	err := put(ctx, client, "/metadata/"+key, s.settings)
	for number := 1; number <= s.CurrentVersion && err == nil; number++ {
		v, data, then := s.Versions[strconv.Itoa(number)], json.RawMessage("{}"), "/destroy/"
		if v != nil && !v.Destroyed {
			if data, then = v.data, ""; v.deleted() {
				then = "/delete/"
			}
		}
		if err = put(ctx, client, "/data/"+key, request{data, options{number - 1}}); err == nil && then != "" {
			err = put(ctx, client, then+key, versionList{[]int{number}})
		}
	}
	return err
}
