//go:build linux

package luks

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"k8s.io/apimachinery/pkg/util/json"

	"github.com/berth/berth/init/internal/tpm"
)

const (
	tokenType   = "berth-tpm2"
	tokenFormat = 1
	// headerSize is cryptsetup's default, with the key slots.
	headerSize = 16 << 20
)

// token is the stored form of the sealed key.
type token struct {
	Type     string   `json:"type"`
	Keyslots []string `json:"keyslots"`
	Format   int      `json:"format"`
	tpm.Sealed
}

// An area holds the data, or a slot's copy of the key to that.
type area struct {
	Type       string `json:"type"`
	Encryption string `json:"encryption"`
}

type keyslot struct {
	Area area `json:"area"`
}

type header struct {
	Keyslots map[string]*keyslot `json:"keyslots"`
	Segments map[string]area     `json:"segments"`
	Tokens   map[string]token    `json:"tokens"`
}

// header reads that of a device, or a copy in bytes.
func (v *Volume) header(source any) (h header, err error) {
	text, err := v.cryptsetup("luksDump", "--dump-json-metadata", source)
	if err != nil {
		return h, err
	}
	// Warnings may come before it. Like cryptsetup, and unlike encoding/json, this decoder tells "a" from "A".
	if err := json.Unmarshal([]byte(text[max(0, strings.Index(text, "{")):]), &h); err != nil {
		return h, fmt.Errorf("read the LUKS header of %s: %w", v.Device, err)
	}
	if t := h.Tokens[tpmSlot]; t.Type == tokenType && t.Format > tokenFormat {
		return h, fmt.Errorf("its sealed key has format %d and this Berth knows %d: boot the newer image", t.Format, tokenFormat)
	}
	return h, nil
}

// checkHeader keeps a copy of the header for Open, and returns the sealed key in it. Anyone can edit a header, and
// with a null cipher in it the right key would open a file system of their making.
func (v *Volume) checkHeader() (tpm.Sealed, error) {
	device, err := os.Open(v.Device)
	if err != nil {
		return tpm.Sealed{}, err
	}
	defer device.Close()
	copied := make([]byte, headerSize)
	if _, err := io.ReadFull(device, copied); err != nil {
		return tpm.Sealed{}, fmt.Errorf("read the LUKS header of %s: %w", v.Device, err)
	}
	h, err := v.header(copied)
	switch {
	case err != nil:
		return tpm.Sealed{}, err
	case h.Tokens[tpmSlot].Type != tokenType || h.Keyslots[tpmSlot] == nil:
		return tpm.Sealed{}, errors.New("it has no sealed key")
	case len(h.Segments) != 1 || h.Segments["0"] != area{"crypt", cipher} || h.Keyslots[tpmSlot].Area != area{"raw", cipher}:
		return tpm.Sealed{}, errors.New("its header names another cipher than Berth gave it")
	}
	v.checked = copied
	return h.Tokens[tpmSlot].Sealed, nil
}
